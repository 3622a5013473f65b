"""The verdicts of the math tasks, under both rules."""

from contextlib import closing

import pytest
from support import tasks
from support.tiny import read_jsonl

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem, Turn
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score

MATH = Tasks(TaskConfig()).of("")


def verdict(response, answer, rendered_prompt=""):
    return MATH.score(Problem("", answer, rendered_prompt=rendered_prompt), [Turn(response)])


def scores(pool, *pairs):
    return tasks.scores(pool, *((Problem("", answer, "source", {"id": 4}), response) for response, answer in pairs))


@pytest.fixture(scope="module")
def math_pool():
    with closing(TaskRunner(TaskConfig(reward_range=[-1.0, 1.0]))) as pool:
        yield pool


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("3 + 4 = 7", 7, 1),
        ("3 + 4 = 8", 7, -1),
        ("", 0, -1),
        ("Try 3, then 4.\nAnswer: 25\nThat took 2 tries.", "025", 1),
        ("#### 1,200\nCheck it with 48.", 1200, 1),
        ("She sold 1,200 clips.", "48 * 25 = <<48*25=1200>>1200\n#### 1,200", 1),
        ("She sold 48.", "48 * 25 = 1200\n#### 1200", -1),
        (r"So \boxed{0.5}, as 2 halves make 1.", r"\frac{1}{2}", 1),
        (r"\boxed{25}", "025", 1),
        ("To find the answer, we add 3 and 15. So the total is 18.", "18.", 1),
        ("To find the answer, we add 3 and 15. So the total is 18.", 3, -1),
        ("The answer is 18, as 3 and 15 show.", 18, 1),
        (r"The final answer is $17$. I hope so. No: \boxed{17} is wrong, so \boxed{18}.", 18, 1),
        (r"\boxed{18}, or rather \boxed{17}", 18, -1),
        (r"\boxed{x+1}", r"Add 2 and subtract 1 to get $\boxed{1+x}$.", 1),
        (r"\boxed{0.00002}", 2e-5, 1),
        (r"\boxed{0.00002}", "2e-05", 1),
        (r"\boxed{1234567}", "1 234 567", 1),
        (r"Answer: 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"**Answer:** 2\sqrt{3} metres.", 2, -1),
        ("The answer is 2^{10}.", 1024, 1),
        ("Answer: 7 or 8", 7, -1),
        ("Answer: 18 apples", 18, 1),
    ],
)
def test_the_math_reward(math_pool, response, answer, reward):
    assert scores(math_pool, (response, answer)) == [Score(reward)]


def pairs(table):
    return [tuple(side.strip() for side in line.split(" | ")) for line in table.strip().splitlines()]


EQUAL = r"""
    -3h + 8 | 8 - 3h
    2ba | 2ab
    pqr | rqp
    bca | abc
    nRT | TnR
    ad - bc | da - cb
    \frac13 mg | \frac{gm}{3}
    3^T | 3 \cdot 3^{T-1}
    \ln 3 \cdot y | y \ln 3
    \sqrt{uv} | \sqrt{u}\sqrt{v}
    {6 \choose 2} | 15
    \lg 1000 | 3
    \operatorname{arctan} 1 | \frac{\pi}{4}
    2\varepsilon | \epsilon + \epsilon
    \Large \color{blue}{7} | 7
    \\frac{3}{4} | 0.75
    4 x 10^3 | 4000
    \frac16 \text{ (about 0.17)} | \frac16
    \frac14 \text{ (or 0.25)} | \frac14
    Rs. 40 | 40
    3 \text{ T} | 3
    8\,\Omega | 8
    8\,\mu\text{m} | 8
    8 \frac{\text{km}}{\text{h}} | 8
    40 \text{ (D)} | D
    \text{(D) I only} | D
    g(x) = 3x - 1 | y = -1 + 3x
    x_1 = 4, x_2 = 5 | x = 5, x = 4
    (p, q) = (3, 8) | p = 3, q = 8
    x = \{\pm 2, 7\} | 7, 2, -2
    t > 2 \text{ and } t \ne 5 | t \ne 5, t > 2
    \{x \mid x \le 4\} | (-\infty, 4]
    \mathbb{R} \setminus \{3\} | x \ne 3
    \begin{cases} x = 3 \\ y = 8 \end{cases} | x = 3, y = 8
    \left\{\begin{array}{l} x = 3 \\ y = 8 \end{array}\right. | (3, 8)
    \frac13 \begin{pmatrix} 1 \\[4pt] -6 \end{pmatrix} | \begin{pmatrix} 1/3 \\ -2 \end{pmatrix}
    d(n - 1) | nd - d
    f(x) = 2x \text{ for all } x \in \mathbb{R} | f(x) = 2x
    3或4 | 4, 3
    n^2 + n | n(n+1)
    \frac{1}{\sqrt2} | \frac{\sqrt{2}}{2}
    \sqrt{3+2\sqrt2} | 1+\sqrt2
    \sin^2 x + \cos^2 x | 1
    \sin \pi | 0
    \sin 30^\circ | 0.5
    \sin^{-1} 1 | \frac{\pi}{2}
    \log_2 8 | 3
    \ln(x^2) | 2\ln|x|
    e^{i\pi} | -1
    (1+i)^2 | 2i
    \frac{1}{1+i} | \frac12 - \frac{i}{2}
    2\mathrm{e} | e + e
    \sqrt[3]{-27} | -3
    2(3) | 6
    2\binom{4}{2} | 12
    5! | 120
    \lfloor 7/2 \rfloor | 3
    \gamma + 1 | 1 + \gamma
    \frac{2b}{2} | b
    \max(2, 7) | 7
    x_1 + x_2 | x_{2} + x_{1}
    2f(x) | f(x) + f(x)
    2\theta | \theta + \theta
    2^{3000} | 4^{1500}
    2^10 | 1024
    3\cdot 2^{n-1} | \frac32 \cdot 2^n
    \frac{\frac12}{\frac14} | 2
    -2\frac{1}{4} | -2.25
    5 3/4 | 5.75
    2½ | 2.5
    0.1\overline{6} | \frac16
    0.142857 | \frac17
    1.732051 | \sqrt3
    0.6666666666666666 | \frac23
    0.50 | .5
    4.8 \times 10^{-30} | 4.8e-30
    70000 | 7E4
    98\,765 | 98765
    1{,}234{,}567.5 | 1234567.5
    \frac{1,000}{8} | 125
    3√2 | \sqrt{18}
    x² | x \cdot x
    45 \text{ km} | 45
    45km | 45 \text{ kilometers}
    9 \mathrm{~m} / \mathrm{s}^2 | 9
    12\,\text{cm}^2 | 12 square centimeters
    60 miles per hour | 60
    18 dollars | \$18.00
    7 (goats) | 7
    7 (cm^2) | 7
    7 \text{ more goats} | 7
    7\text{ 个} | 7
    4\pi \text{ square units} | 4\pi
    25^\circ\text{C} | 25
    21st | 21
    3^{\text{rd}} | 3
    2.5 million | 2500000
    37.5\% | 37.5
    37.5\% | \frac38
    40 percent | 0.4
    9:15 \text{ a.m.} | 9:15 AM
    7 pm | 7:00 p.m.
    6:8 | \frac34
    1101_2 | 1101_{2}
    1101 | 1101_2
    \textbf{(D)}\ 40 | D
    \textbf{(D) } 40 | 40
    \text{(C)} | c
    FALSE | \text{false}
    \text{No real roots} | no real roots
    -3 \le y < 5 | [-3, 5)
    x < 6 \text{ and } x \ge 4 | [4, 6)
    x > 4 | (4, \infty)
    x < 0 \text{ or } x \geq 2 | (-\infty, 0) \cup [2, \infty)
    x \in (1, 3] | 3 \ge x > 1
    x \neq 2 | (-\infty, 2) \cup (2, \infty)
    2x > 6 | x > 3
    y = 2x + 3 | 4x - 2y + 6 = 0
    k = 9 | 9
    1 \pm \sqrt2 | 1 - \sqrt2, 1 + \sqrt2
    x = \pm 3 | \{3, -3\}
    x = 1 \text{ or } x = 6 | 6, 1
    x = 1, y = 6 | (1, 6)
    (1,200) | (1, 200.0)
    \frac{2}{3} \approx 0.67 | \frac46
    \begin{bmatrix} 0.5 & 1 \\ 0 & 2 \end{bmatrix} | \begin{pmatrix} \frac12 & 1 \\ 0 & 2 \end{pmatrix}
"""
DIFFERENT = r"""
    8 - 3h | 5
    5m | 5
    3x - 8y = 0 | 0
    x^2 + y^2 = 9 | 9
    \frac13 mg | \frac13
    2\Omega | 2
    8\,\mu\text{m} | 8 \text{ m}
    \frac{dy}{dx} | \frac{y}{x}
    \text{tea} | \text{eat}
    no | on
    AB | ab
    f(x) = 2x | g(x) = 2x
    x_1 = 4 | x_2 = 4
    (p, q) = (3, 8) | p = 8, q = 3
    5 s | 5
    3c | 3d
    3bc | 3
    2mg | 2
    4 xyz | 4
    4 abcd | 4
    a + 2cm | a + 2
    2\text{i} | 2
    R - r | 0
    |x| | x
    \sqrt{x^2} | x
    \max(x, 50) | 50
    0.00000003 | 0.00000002
    10^{-40} | 0
    e^{-900} | e^{-901}
    \frac{1}{5^{60}} | \frac{1}{5^{61}}
    2^{3000} + 1 | 2^{3000}
    12345678901234567891.0 | 12345678901234567890
    \pi + 10^{-60} | \pi
    1.0000001 | 1
    0.1234567 | 0.1234568
    0.007813 | \frac{1}{128}
    0.333 | \frac13
    0.333334 | \frac13
    0.000003 | \frac{1}{300000}
    \frac{355}{113} | \pi
    2(3) | 5
    5 6 | 11
    5 6 | 30
    5 6 | 56
    121_3 | 121_4
    121_3 + 1 | 122
    5 \text{ cm} | 5 \text{ m}
    5 \text{ cm}^2 | 5 \text{ cm}^3
    3 \text{ million} | 3
    3 \text{ squared} | 3
    3 \text{ or more} | 3
    9:15 \text{ a.m.} | 9:15 \text{ p.m.}
    4:30 | 2:15
    1:2:3 | 1:3:2
    0.4\% | 40\%
    40 | 0.4
    PRQ | PQR
    \text{listen} | \text{silent}
    \text{(D) } 40 | C
    \text{(D) } 40 | \text{(D) } 41
    \text{(A) } 3, \text{(B) } 4 | A
    \text{(A) or (B)} | B
    -3 < y < 5 | [-3, 5)
    -3 < y < 5 | -3, 5
    x > 3 | x < 3
    x > 3 | 3
    x > 3 \text{ and } x < 1 | x > 3 \text{ or } x < 1
    \gamma + 1 | 1
    x = 3 | y = 3
    (2, 1) | (1, 2)
    x = 1, y = 6 | 6, 1
    1, 2, 3 | 1, 2
    \pm 3 | 3
    \frac10 | \frac20
"""


@pytest.mark.parametrize(("one", "other"), pairs(EQUAL))
def test_equal_answers_match_either_way(one, other):
    assert (verdict(rf"\boxed{{{one}}}", other), verdict(rf"\boxed{{{other}}}", one)) == (1, 1)


@pytest.mark.parametrize(("one", "other"), pairs(DIFFERENT))
def test_different_answers_match_neither_way(one, other):
    assert (verdict(rf"\boxed{{{one}}}", other), verdict(rf"\boxed{{{other}}}", one)) == (0, 0)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("I tried 8.\n<answer>\n31\n</answer> That took 2 tries.", "31", "2"),
        (r"\boxed{8} <answer>5\sqrt{3}</answer>", r"\sqrt{75}", "8"),
        (r"<answer>It is $\boxed{6}$, not 7.</answer>", "6", "7"),
        ("<answer>With 3 bags she has 24 pears.</answer>", "24", "3"),
        ("<answer>6</answer> goes in <answer></answer> tags.", "6", "7"),
        ("<answer>6</answer><answer>7</answer>", "7, 6", "7"),
        (r"<think>\boxed{8}</think>So it is 9.", "9", "8"),
        (r"\boxed{8}</think>So it is 9.", "9", "8"),
        (r"\boxed{9}, in \boxed{ } or \boxed{\text{your answer}}.", "9", "8"),
        (r"\boxed{9}. Let me check: \boxed{8", "9", "8"),
        (r"$\boxed{8}$ or $\boxed{9}$", "9, 8", "9"),
        (r"It could be \boxed{8}. Or perhaps it is \boxed{9}.", "9, 8", "9"),
        ("\\[\\boxed{7}\\]\n\\[\\boxed{8}\\]\n\\[\\boxed{9}\\]", "7, 8, 9", "9"),
        (r"The smaller root is \boxed{8} and the larger one is \boxed{9}.", "8, 9", "9"),
        (r"The answer is \boxed{8}. The answer is \boxed{9}.", "8, 9", "9"),
        (r"The side is \boxed{3}. The answer is \boxed{9}.", "9", "3, 9"),
        ("<answer>abc + 1</answer>", "1 + abc", "1"),
        (r"\boxed{\frac12}, or \boxed{0.5}", "0.5", "2"),
        (r"I had \boxed{8}. Wait, it is \boxed{9}.", "9", "8, 9"),
        (r"The side is \boxed{3}, so the area is \boxed{9}.", "9", "3, 9"),
        ("The answer is 8 or maybe 9.", "8, 9", "8"),
        ("So she has 8 pears or 9 pears.", "8, 9", "9"),
        ("The answer is $8$ and $-9$, as 72 shows.", "8, -9", "8"),
        ("The answer is 6t.", "6t", "6"),
        ("So the height is 9 - 4h", "-4h + 9", "5"),
        ("The answer is 30 m.", "30", r"30 \text{ cm}"),
        ("The answer is 3 million dollars.", "3000000", "3"),
        ("They arrive at 5:10 p.m.", "5:10 pm", "5:10 am"),
        ("The answer is C, since 4 is even.", "C", "4"),
        ("The answer is (C) 14.", "C", "B"),
        ("Answer: Yes, since 4 is even.", "yes", "4"),
        ("The answer is:\n\\[\n\\frac{3}{4}\n\\]\nThat took 2 tries.", "0.75", "2"),
        ("The answer is **42**.", "42", "4"),
        ("It costs $5 today and $6 tomorrow.", "6", "5"),
        ("So 12 is the value of $x$.", "12", "x"),
        ("She has 14!", "14", "1"),
        (r"\boxed{m + n = 14}", "14", "7"),
        (r"\boxed{f^{-1}(x) = 2x}", "2x", "2"),
        ("**Final Answer:** The cost of 4 hats is $36.\n\nThat took 2 tries.", "36", "4"),
        ("Answer:\n1. She has 4 + 2 = 6 hats.\n\n2. They cost $36.", "36", "1"),
        ("Answer: She earns $36 in 4 days.", "36", "4"),
        ("Answer: After 4 days, she has 36 hats.", "36", "4"),
        ("It takes 2 hours (120 minutes).", "2", "240"),
        ("Answer: 4 hats * $9 = $36", "36", "4"),
        ("So she earns **$36** in 4 days.", "36", "4"),
        ("**1. Multiply** 4 * 9 = 36", "36", "1"),
        ("The answer is 36 (4 hats at $9).", "36", "4"),
        ("The answer is 36 — 4 times 9.", "36", "4"),
        ("The answer is 36 ✅", "36", "3"),
        ("The total is 36<|im_end|>", "36", "3"),
        ('{"answer": 36}', "36", "3"),
        ("So 2x = 72 => x = 36", "36", "72"),
        (r"\begin{align*} x &= 4 \cdot 9 \\ &= 36 \end{align*}", "36", "9"),
        ("Thus\n\\[ a - b \\]", "a - b", "a"),
        ("The answer is 36. This answer is reasonable.", "36", "reasonable"),
        ("The force is 36 N.", "36", r"36 \text{ J}"),
        ("He has 36 T-shirts.", "36", "36T"),
        ("The answer is $4$ million.", "4000000", "4"),
        ("The answer is negative 4.", "-4", "4"),
        ("The answer is arctan(4).", r"\arctan 4", "4"),
        ("The answer is 4 : 9.", "4:9", "4"),
        ("The answer is ax + by.", "by + ax", "ax"),
        ("The answer is **4** or **9**.", "4, 9", "4"),
        ("As 4 is even, the correct option is (D).", "D", "4"),
        ("The answer is A because 4 is even.", "A", "4"),
        ("4是偶数。故选D。", "D", "4"),
        (r"One is \boxed{4}. The second is twice that, so the answer is \boxed{8}.", "8", "4, 8"),
        (r"We get \boxed{36}, which is \boxed{D}.", "D", "C"),
        ("所以一共有18个。", "18", "1"),
    ],
)
def test_the_final_answer_of_a_response(response, right, wrong):
    assert (verdict(response, right), verdict(response, wrong)) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        r"<think>It is \boxed{9}.",
        r"<think>Hm.</think>\boxed{9}<think>But",
        "<think><answer>9</answer></think>I give up.",
        r"It is \boxed{9",
        "The answer is not 9.",
        "The answer is less than 9.",
    ],
)
def test_a_response_without_a_conclusion_earns_nothing(response):
    assert verdict(response, 9) == 0


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<|user|>Add.<|assistant|><think>\n", True),
        ("Think between <think> and </think>. Add.\nAssistant: <think>", True),
        ("<|user|>Add.<|assistant|><think>\nOkay, ", True),
        ("<|user|>Add.<|assistant|><think>\n\n</think>\n\n", False),
        ("<|user|>Add. Begin with <think><|end|><|assistant|>", False),
        ("You may use a <think> tag. Add.\n", False),
    ],
)
def test_reasoning_that_the_prompt_opens_must_be_closed(prompt, is_open):
    assert verdict(r"\boxed{9}", 9, prompt) == (0 if is_open else 1)
    assert verdict(r"Hm.</think>\boxed{9}", 9, prompt) == 1
    assert verdict(MATH.reference(Problem("", 9, rendered_prompt=prompt)), 9, prompt) == 1


@pytest.mark.parametrize(
    ("prompt", "first_turn", "last_turn", "reward"),
    [
        ("<think>\n", "<python>print(9)</python>", r"\boxed{9}", 0),
        ("<think>\n", "<python>print(9)</python>", r"Good.</think>\boxed{9}", 1),
        ("<think>\n", "Run it.</think><python>print(9)</python>", r"\boxed{9}", 1),
        ("<think>\n", "<python>print('</think>')</python>", r"\boxed{9}", 0),
        ("", "<think><python>print(9)</python>", r"\boxed{9}", 0),
        ("", r"\boxed{9}<python>print(9)</python>", "I give up.", 0),
    ],
)
def test_reasoning_goes_on_across_programs(prompt, first_turn, last_turn, reward):
    task = Tasks(TaskConfig(name="math_python")).of("")
    assert task.score(Problem("", 9, rendered_prompt=prompt), [Turn(first_turn), Turn(last_turn)]) == reward


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"Either $n=\boxed{2}$ or $n=\boxed{7}$.", "7, 2", "7"),
        ("#### Plan\nWe get $\\boxed{56}$.\n#### Test\n56/8 = 7", "56", "7"),
        ("Halve it.\n#### \\frac12", "0.5", "2"),
        ("Add 3 and 5 to see how many there are. The answer is 8.", "8", "5"),
        ("['17']", "17", "1"),
        ("[17]", "17", "1"),
        (r'["\\frac{1}{4}"]', "0.25", "4"),
        (r"['\frac{1}{4}']", "0.25", "4"),
        ("\N{FULLWIDTH DIGIT FOUR}", "4", "5"),
        (0.1 + 0.2, "0.3", "0.31"),
        (1e22, "10^{22}", "10^{22} + 1"),
    ],
)
def test_the_final_answer_of_a_reference(reference, right, wrong):
    assert (verdict(rf"\boxed{{{right}}}", reference), verdict(rf"\boxed{{{wrong}}}", reference)) == (1, 0)


@pytest.mark.parametrize("rule", ["equivalent", "dapo"])
@pytest.mark.parametrize(
    "reference",
    [
        '{"inputs": ["2"], "outputs": ["4"]}',
        "[{'input': '2', 'output': '4'}]",
        {"inputs": ["2"], "outputs": ["4"]},
        "def double(n):\n    answer = 2 * n\n    return answer",
        "assert double(2) == 4",
        '["assert double(2) == 4"]',
        "#include <cstdio>\nint main() {}",
    ],
)
def test_a_row_of_a_coding_task_is_refused(reference, rule):
    with pytest.raises(ValueError, match=r"task\.by_source"):
        Tasks(TaskConfig(math_rule=rule)).of("").prompt(Problem("Double it.", reference))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("Each of the 4 boxes holds 6 eggs, which makes 24 eggs in all.", "worked solution"),
        ("She has 4 * 6 = 24 eggs.", "worked solution"),
        ("#### Plan\nMultiply.\n#### Test\n24/6 = 4", "worked solution"),
        ("1+" * 300 + "1", "long text"),
        (r"\boxed{}", "empty"),
        ("2}{3", "unbalanced"),
        (r"It is \boxed{24", "unbalanced"),
        ("['3', '4']", "is a list"),
    ],
)
def test_a_reference_that_no_response_could_match_is_refused(reference, message):
    with pytest.raises(ValueError, match=message):
        MATH.prompt(Problem("", reference))


def test_words_inside_a_formula_make_no_worked_solution():
    cases = "\\begin{cases}\n1 & \\text{if it is odd} \\\\\n2 & \\text{if it is even}\n\\end{cases}"
    assert verdict(rf"\boxed{{{cases}}}", cases) == 1


def test_a_doubtful_reference_brings_a_warning():
    def warnings(reference, task=MATH):
        return " ".join(task.warnings(Problem("Answer:", reference)))

    assert "a sentence" in warnings("She sold 24 eggs") and "a sentence" in warnings("It is 24")
    assert "read as a variable" in warnings("24 m")
    assert not any(map(warnings, ["24 miles per hour", r"She sold \boxed{24} eggs", "24m", "1, 2 and 3"]))
    assert "a sentence" in warnings(r"She sold \boxed{24} eggs", Tasks(TaskConfig(math_rule="dapo")).of(""))


@pytest.mark.parametrize(
    "answer", ["9^{9^{9^9}}", "(10^{9})!", r"\binom{10^{12}}{10^{11}}", "(" * 400 + "2" + ")" * 400]
)
def test_an_answer_that_is_too_large_to_compute_is_wrong(answer):
    assert verdict(rf"\boxed{{{answer}}}", 3) == 0


@pytest.mark.parametrize("piece", [r"\boxed{3} ", "<answer> ", "see <python> ", "answer: ", "{", r"\( ", "1 ("])
def test_a_megabyte_of_repeats_is_judged(piece):
    """A search that starts afresh at each repeat would take hours."""
    task = Tasks(TaskConfig(name="math_python")).of("")
    turns = [Turn(piece * (10**6 // len(piece)) + r"\boxed{3}")]
    assert task.observe(Problem("", 3), turns) is None
    assert task.score(Problem("", 3), turns) == 1


def test_every_public_reference_is_accepted_and_matches_itself(public_data):
    files = sorted((public_data / "math").glob("*.jsonl"))
    problems = [Problem("", row["answer"]) for file in files for row in read_jsonl(file)]
    assert problems and not [problem.answer for problem in problems if MATH.warnings(problem)]
    assert not [problem.answer for problem in problems if not verdict(MATH.reference(problem), problem.answer)]


def test_every_math_500_answer_is_recognised_after_a_colon(math_pool, public_data):
    answers = [row["answer"] for row in read_jsonl(public_data / "math/math500.jsonl")]
    results = scores(math_pool, *((f"Answer: {answer}", answer) for answer in answers))
    assert not [answer for answer, score in zip(answers, results, strict=True) if score.reward < 1]


def test_the_math_reward_agrees_with_published_verdicts(math_pool, public_data):
    cases = []
    for row in read_jsonl(public_data / "verdicts/gsm8k_model_solutions.jsonl"):
        answer = row["ground_truth"].rpartition("A:")[2]
        cases += [(v["solution"], answer, v["is_correct"]) for v in row.values() if isinstance(v, dict)]
    for row in read_jsonl(public_data / "verdicts/math_model_solutions.jsonl"):
        cases += [
            (response, row["answer"], right) for response, right in zip(row["response"], row["score"], strict=True)
        ]
    results = scores(math_pool, *(case[:2] for case in cases))
    disagreements = [case for case, score in zip(cases, results, strict=True) if (score.reward > 0) != case[2]]
    # The published grader wrongly rejects all eight answers to one problem, which spell the same time of day.
    mistakes = [case for case in cases if case[1] == r"\text{4:30 p.m.}" and r"\boxed{4:30 \text{ p.m.}}" in case[0]]
    assert (len(cases), len(mistakes)) == (2000, 8) and disagreements == mistakes


@pytest.fixture(scope="module")
def dapo_pool():
    with closing(TaskRunner(TaskConfig(math_rule="dapo", reward_range=[-1.0, 1.0], workers=1))) as pool:
        yield pool


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("Two pairs make four.\nAnswer: 4", "4", 1),
        ("Answer: 5", "4", -1),
        pytest.param(r"It is \boxed{4}.", "4", -1, id="a box alone"),
        pytest.param("So far we have 4", "4", -1, id="a lucky last number"),
        ("The answer is 4", "4", -1),
        ("final ANSWER :\n\n4\nThat took 2 tries.", "4", 1),
        ("Answer: 3\nNo, wait.\nAnswer: 4", "4", 1),
        ("Answer: 4\nNo, wait.\nAnswer: 3", "4", -1),
        pytest.param("Answer: 3. Answer: 4", "4", -1, id="the first label of a line takes the whole line"),
        pytest.param("Answer: 4\n".ljust(300, "z"), "4", 1, id="within the last 300 characters"),
        pytest.param("Answer: 4\n".ljust(301, "z"), "4", -1, id="before them"),
        ("Answer: 4.", "4", -1),
        ("**Answer:** 4", "4", -1),
        ("Answer: 4.0", "4", -1),
        ("Answer: 25", "025", -1),
        ("Answer: 0.5", r"\frac{1}{2}", -1),
        (r"Answer: $\boxed{4}$, I think", "4", 1),
        (r"Answer: \(4\)", "4", -1),
        ("Answer: $4.$", "4", 1),
        ("Answer: n = 2 + 2 = 4", "k=4", 1),
        ("Answer: 4 square feet", "4", 1),
        ("Answer: 4 apples", "4", -1),
        (r"Answer: 4\ \mbox{m}", r"4^\circ", 1),
        (r"Answer: \$1,200", "1{,}200", 1),
        ("Answer: -1,200", "-1200", -1),
        (r"Answer: \frac12 + \sqrt3", r"\frac{1}{2}+\sqrt{3}", 1),
        (r"Answer: \textbf{a circle}", r"\text{circle}", 1),
        (r"Answer: 1 \text{ and } x", "1,x", 1),
        ("Answer: 4", r"\boxed{4}", 1),
        ("Answer: 4", 4, 1),
        ("Answer: 4", 4.0, 1),
        ("Answer: 0.00002", 2e-5, 1),
    ],
)
def test_the_dapo_rule(dapo_pool, response, answer, reward):
    assert scores(dapo_pool, (response, answer)) == [Score(reward)]


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("Answer: 4", 1),
        (r"\boxed{4}", 0),
        ("<python>\n# Answer: 4\n</python>", 0),
        (f"Answer: 4\n<python>{'#' * 300}</python>", 1),
    ],
)
def test_the_dapo_rule_reads_the_last_turn_outside_its_programs(text, reward):
    task = Tasks(TaskConfig(name="math_python", math_rule="dapo")).of("")
    assert task.score(Problem("", "4"), [Turn("Answer: 4"), Turn(text)]) == reward
