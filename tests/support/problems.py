"""Small problems of our own, in Frontier-CS's layout. Their judges use testlib's arguments, messages and statuses."""

# The score is the contestant's number over the best one. Like testlib, it quotes what it cannot read.
CHECKER = r"""
#include <cstdio>
#include <cstdlib>
int main(int, char** files) {
    char word[200] = "", *end;
    long best;
    fscanf(fopen(files[2], "r"), " %199[^\n]", word);
    fscanf(fopen(files[3], "r"), "%ld", &best);
    long given = strtol(word, &end, 10);
    if (end == word || *end) return fprintf(stderr, "wrong output format \"%s\" is no number", word), 2;
    if (given > best) return fprintf(stderr, "wrong answer %ld is too large", given), 1;
    if (given == best) return fprintf(stderr, "ok"), 0;
    if (given == -2) abort();
    if (given < 0) return fprintf(stderr, "FAIL unforeseen"), 3;
    return fprintf(stderr, "points Ratio: %.4f", 1.0 * given / best), 7;
}
"""
# Guess the number. The score is 1 over the number of guesses. The reply to 7 is slow.
INTERACTOR = r"""
#include <cstdio>
#include <unistd.h>
int main(int, char** files) {
    int secret, guess;
    fscanf(fopen(files[3], "r"), "%d", &secret);
    for (int guesses = 1; guesses <= 8 && scanf("%d", &guess) == 1; guesses++) {
        if (guess == 7) usleep(300000);
        puts(guess < secret ? "more" : guess > secret ? "less" : "yes");
        fflush(stdout);
        if (guess == secret) return fprintf(stderr, "points Ratio: %.4f", 1.0 / guesses), 7;
    }
    return fprintf(stderr, "wrong answer not found"), 1;
}
"""
LIMITS = "time: 0.5s\nmemory: 64m\nsubtasks: [{score: 90, n_cases: 1}, {score: 10, n_cases: 1}]\n"


def write_problems(folder):
    problems = {
        "double": {"config.yaml": LIMITS, "chk.cc": CHECKER, "statement.txt": "Print at most twice the input."},
        "guess": {
            "config.yaml": f"type: interactive\n{LIMITS}",
            "interactor.cc": INTERACTOR,
            "statement.txt": "Guess.",
        },
    }
    for name, files in problems.items():
        (folder / name / "testdata").mkdir(parents=True)
        cases = {f"testdata/{n}.{side}": str(value) for n in (1, 2) for side, value in (("in", n), ("ans", 2 * n))}
        for file, content in (files | cases).items():
            (folder / name / file).write_text(content)
    return folder


def cpp(body):
    headers = "".join(f"#include <{name}>\n" for name in ("cstdio", "cstdlib", "cstring", "unistd.h"))
    return f"```cpp\n{headers}int main() {{ int n = 0; {body} }}\n```"
