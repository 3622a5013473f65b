"""Finding the final answer in a text. Every pattern here takes time in proportion to the text's length."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from megatron_easyppo.tasks.math import units
from megatron_easyppo.tasks.math.notation import FUNCTIONS

_OPEN_REASONING = re.compile(r"<think>(?:\s*|\n[^<\[\n]*)\Z")  # a template may also write the first words
_ANSWER_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox)\s*+\{)|\\.|[{}]")
_PLACEHOLDER = re.compile(r"(?i)(?:\\(?:text\w*+|boxed|[lc]?dots|[,; ])|(?:your|final|the) |answer|here|[\s{}.?$])*+")
# A number alone, since a Markdown heading begins in the same way.
_GSM8K_ANSWER = re.compile(r"####[ \t]*+\$?(-?\d[\d,]*+(?:\.\d++)?)\.?[ \t\r]*+$", re.MULTILINE)
_ANSWER_LABEL = re.compile(
    r"(?!answer is (?:correct|reasonable|consistent|verified)\b)"  # these only comment on the answer
    r"(?:(?:answer|correct (?:option|choice))[ \t*]*+(?:is\b[ \t*]*+:?|[:=])|答案[是为:\uff1a]++|故选\uff1a?)[\s*]*+",
    re.IGNORECASE,
)
# A clause, numbered steps and a calculation in words end with their result.
_WORKING = re.compile(r"that |1\. \**+[A-Z]|(?:Step|Let|First)\b|(?:[A-Z][a-z]++ |\$?[\d.,]++ [a-z]++ [+*/x]).*=")
# The words of a sentence that come before its result, as in "The cost of 3 hats is $18".
_SUBJECT = re.compile(r"[A-Z][a-z]++ [^,.]*?\b(?:is|are|was|be) (?=[-*$\\\d])|(?:After|In|For|With) [^,.]*+, ")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*+>>")  # GSM8K's solutions have them, and models that learned from those

# What stands between two answers tells whether the second adds to the first or takes its place.
_LONGEST_LINK = 100
_RETRACTS = re.compile(r"\b(?:wrong|incorrect|mistake|error|correct\w*|rather|instead|actually|wait|oops|no|not)\b")
_HEDGES = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|could|might)\b")
_ADDS = re.compile(r"\b(?:also|second|(?:an)?other)\b(?!.*\b(?:the|final) answer)", re.DOTALL)
_CONCLUDES = re.compile(r"\b(?:so|thus|hence|therefore|(?<!and )then|which|answer|final\w*)\b")
_WORD = re.compile(r"(?<![\\a-z])[a-z]{3,}")
_CONJUNCTION = re.compile(r"[\s,(]*+(?:(?:and|or|maybe|perhaps|possibly)\s*+)*+")

_TOKEN = re.compile(
    r"""
      (?P<formula>(?:
          \$\$[^$]++\$\$
        | \\\[(?:(?!\\[][]).)++\\\]
        | \\\((?:(?!\\[()]).)++\\\)
        | (?<!\d)\$(?!\d[\d,.]*+\s++[a-zA-Z]{2})(?:\\\$|[^$\n])++\$(?!\d)  # but not two prices
      )(?:\ (?:thousand|[mb]illion))?)
    | (?:FUNCTIONS)\b | (?:negative|minus)\ (?=\d) | (?<=\d)\ :\ (?=\d) | (?<=\+\ )[a-z]{2}\b(?![ ]*+[\w$])
    | (?P<word>
          [ap]\.m\b\.? | [a-zA-Z]++'[a-z]++ | (?:[A-Z]-)?[a-zA-Z]{3,} | [aAI](?=\ [a-zA-Z]{2})
        | (?i:a[mnst]|b[ey]|do|[hmw]e|i[fnst]|my|no|o[fnr]|pm|[st]o|u[ps])\b | [\u0400-\u1fff\u3040-\ud7ff]++
      )
    | (?P<stop>
          [.;:?](?![\w\\]) | [\n"`\#\u3002\uff0c\uff1a] | </?[a-zA-Z]++> | <\|\w++\|> | =>
        | (?<!\w)' | (?<=\d)'(?![\w']) | __
        | [\u2014\u2190-\u21ff\u2600-\u27bf\U0001f300-\U0001faff]  # dashes, arrows, emoji
        | (?<![^\n])[-*]\ (?=\S) | (?<!\w)\*\* | \*\*(?![\w(])  # Markdown's bullets and bold type
      )
    | \\[a-zA-Z]++(?:\{[^{}]*+\})? | \\. | \d++[a-zA-Z]*+ | [a-zA-Z]++ | .
    """.replace("FUNCTIONS", FUNCTIONS),
    re.VERBOSE | re.DOTALL,
)


class _Span(NamedTuple):
    start: int
    end: int
    content: str


def opens_reasoning(prompt: str) -> bool:
    """Whether the model begins inside <think>. An instruction that names the tag is followed by more text."""
    return bool(_OPEN_REASONING.match(prompt, max(prompt.rfind("<think>"), 0)))


def after_reasoning(prompt: str, turns: list[str]) -> str:
    """What the last turn says once the reasoning has ended, which is nothing if it never does."""
    is_reasoning = opens_reasoning(prompt)
    conclusion = ""
    for turn in turns:
        _, closing_tag, conclusion = turn.rpartition("</think>")
        is_reasoning = "<think>" in conclusion or (is_reasoning and not closing_tag)
    return "" if is_reasoning else conclusion


def final_answer(text: str) -> str:
    """The answer that a response ends with. Answers that are given together come as one list."""
    if (marked := marked_answer(text)) is not None:
        return marked
    if numbers := _GSM8K_ANSWER.findall(text):
        return numbers[-1]
    text = _CALCULATOR_NOTE.sub("", text)
    return stated_answer(text) or _last_formula(text) or text


def marked_answer(text: str) -> str | None:
    """What the last answer tags hold, or else the last boxes. None if there are neither."""
    tags = [_Span(*tag.span(), tag[1]) for tag in _ANSWER_TAGS.finditer(text) if not _PLACEHOLDER.fullmatch(tag[1])]
    if tags:
        return _listed([_tagged_answer(tag.content) for tag in _last_group(text, tags, _adds_an_answer)])
    boxes, is_cut_off = _boxes(text)
    if boxes:
        return _listed([box.content for box in _last_group(text, boxes, _adds_an_answer)])
    return "" if is_cut_off else None


def stated_answer(text: str) -> str | None:
    """What follows the last "answer is" or "Answer:"."""
    labels = list(_ANSWER_LABEL.finditer(text))
    return _opening_answer(text[labels[-1].end() :]) if labels else None


def _tagged_answer(content: str) -> str:
    content = content.strip()
    if (boxed := marked_answer(content)) is not None:
        return boxed
    if content[0].isalpha() and len(_WORD.findall(content.lower())) > 1:  # a sentence ends with its result
        return final_answer(content)
    return _opening_answer(" ".join(content.replace(";", ",").split())) or content


def _opening_answer(text: str) -> str | None:
    """The answer in the first line, which may go on to explain it."""
    text = re.sub(r"(?i)\A(?:option|choice|therefore|thus) ", "", text)
    line = text.partition("\n")[0].strip()
    if denial_or_truth := re.match(r"(yes|no|true|false)(?=[*,.;!]|$)|(?:not|\w++ than)\b", line, re.IGNORECASE):
        return denial_or_truth[0]
    if re.match(r"\([A-J]\)|[A-J](?:[).:] | because)", line):  # a choice, and what it stands for
        return _first_sentence(line)
    if _WORKING.match(_first_sentence(line)):
        return _last_formula(text) or _first_sentence(line)
    if subject := _SUBJECT.match(line):
        text, line = text[subject.end() :], line[subject.end() :]
    formulas = [span for span in _formulas(text) if span.start == 0 or _is_a_value(span.content)]
    if not formulas or formulas[0].start > len(line):
        return None if line.endswith(":") else _first_sentence(line)
    group = formulas[:1]
    for formula in formulas[1:]:
        if not _are_listed(text, group[-1], formula):
            break
        group.append(formula)
    return _listed([formula.content for formula in group])


def _first_sentence(line: str) -> str:
    return re.split(r"(?<=..)\. |, (?:as|since|because|which) | because ", line)[0]


def _last_formula(text: str) -> str:
    formulas = [span for span in _formulas(text) if _is_a_value(span.content)]
    group = _last_group(text, formulas, _are_listed)
    # Bold type marks the result within the last sentence, as in "She earns **$18** in 2 days."
    before = _last_group(text, formulas[: -len(group)], _are_listed)
    if before and text.endswith("**", 0, before[-1].start) and not text.endswith("**", 0, group[0].start):
        is_same_clause = not re.search(r"[.:=\n]", text[before[-1].end : group[0].start])
        group = before if is_same_clause and "=" not in group[0].content else group
    # At the end of a sentence, an exclamation mark is seldom a factorial.
    return _listed([span.content.rstrip("!") for span in group])


def _is_a_value(formula: str) -> bool:
    """Whether the formula states a value. A letter alone, as in "the value of $x$", only names something."""
    return bool(re.search(r"[\dπ]|\\[a-zA-Z[]|\$[^$]{2}|\\\([^\\]{4}", formula))


def _boxes(text: str) -> tuple[list[_Span], bool]:
    """The outermost boxes that hold something, and whether the text ends inside one."""
    boxes = []
    opening, depth = None, 0
    for token in _BOX_OR_BRACE.finditer(text):
        if opening is None:
            if token["box"]:
                opening, depth = token, 1
        elif token["box"] or token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if depth == 0:
                boxes.append(_Span(opening.start(), token.end(), text[opening.end() : token.start()]))
                opening = None
    return [box for box in boxes if not _PLACEHOLDER.fullmatch(box.content)], opening is not None


def _formulas(text: str) -> Iterator[_Span]:
    """The mathematics in running text: what stands between delimiters, and what is left between words."""
    start = 0
    for token in _TOKEN.finditer(text):
        if not token.lastgroup or (token["word"] and _goes_on(text, start, token)):
            continue
        yield from _bare_formula(text, start, token.start())
        if token["formula"]:
            yield _Span(*token.span(), token[0])
        start = token.end()
    yield from _bare_formula(text, start, len(text))


def _goes_on(text: str, start: int, word: re.Match[str]) -> bool:
    """Whether the word is part of the formula that begins at `start`, as a unit or a product of variables."""
    if len(word[0]) > 2 and units.is_product(word[0]):
        return True
    before = text[max(start, word.start() - 3) : word.start()].rstrip(" /")
    return bool(before) and before[-1] not in ",-(" and units.belongs_to_a_number(word[0])


def _bare_formula(text: str, start: int, end: int) -> Iterator[_Span]:
    """Yield the formula in text[start:end], if there is one, without the punctuation of the sentence around it."""
    content = text[start:end].lstrip(" \t,)*/").rstrip(" \t\r,(-*/=")
    if sum(map(content.count, ")]}")) > sum(map(content.count, "([{")):
        content = re.sub(r"[)}]$", "", content)
    # A remark follows, as in "18 (9 each)" or "1/2 (50%)".
    content = re.sub(r"(?<=\w) \((?:[^()\]]*+|\d[\d.]*+(?:%| [a-z]++)\))$", "", content)
    if re.search(r"\w", content):
        start = text.index(content, start)
        # Outside a formula a space counts, so that "30 m" is a length and "30m" a product.
        with_unit = re.sub(r"((?:^|= )[\d.,]++) ([mgshl]|[ekMG]?[A-Z])(\^\d|[²³])?$", r"\1 \\text{\2}\3", content)
        yield _Span(start, start + len(content), with_unit)


def _last_group(text: str, spans: list[_Span], joins: Callable[[str, _Span, _Span], bool]) -> list[_Span]:
    first = len(spans) - 1
    while first > 0 and joins(text, spans[first - 1], spans[first]):
        first -= 1
    return spans[first:]


def _are_listed(text: str, first: _Span, second: _Span) -> bool:
    link = text[first.end : second.start].replace("**", "").replace("or\n", "or ")
    if re.fullmatch(r"(?: [a-z]++){1,2},? or(?: maybe| perhaps)? ", link):  # as in "7 apples or 8 apples"
        return True
    return bool(link.strip()) and "\n" not in link and bool(_CONJUNCTION.fullmatch(link))


def _adds_an_answer(text: str, first: _Span, second: _Span) -> bool:
    link = text[first.end : second.start].lower()
    if len(link) > _LONGEST_LINK or _RETRACTS.search(link):
        return False
    lead_in = re.split(r"[.\n]", link)[-1].lstrip()
    has_same_lead_in = text[max(first.start - len(lead_in), 0) : first.start].lower() == lead_in
    if _HEDGES.search(link) or _ADDS.search(link) or ("answer" in lead_in and has_same_lead_in):
        return True
    if _CONCLUDES.search(link):
        return False
    is_one_sentence = not re.search(r"\.\W*\s", link)
    return len(_WORD.findall(link)) <= 1 or (is_one_sentence and bool(re.search(r"\band\b|[,;]", link)))


def _listed(answers: list[str]) -> str:
    return ", ".join(dict.fromkeys(answer.strip() for answer in answers))
