"""Columns that may be part of the question, but that the model would not see."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from megatron_easyppo.data.conversation import Chat, as_messages, question_of
from megatron_easyppo.data.lookup import folded
from megatron_easyppo.data.values import is_empty, parsed

TEXT_ONLY = "the trainer handles only text"

_MEDIA_NAME = re.compile(
    r"((decoded|input|question)_)?(image|img|picture|photo|video|audio)s?(_?(\d+|urls?|paths?|files?|bytes|base64|data))?"
    r"|multi_?modal_(data|inputs)|pixel_values|inline_data"
)
_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tiff", ".wav", ".mp3", ".flac", ".mp4", ".webm")
_DATA_URLS = ("data:image/", "data:audio/", "data:video/")

# A column's name is judged as a whole first, and then by its words, in the singular.
_QUESTION_NAME = re.compile(
    r"[a-e]|op[a-e]|(answer|candidate)_(choices|options)|answer_?[a-e]|starter_code|code_context"
    r"|sol[12]|answer[0-4]|question_title|(source|reference)_(text|passage|document|sentence)"
)
# These hold a label in some data sets and a part of the question in others, so their text decides.
_UNCERTAIN_NAME = re.compile(r"task(_(description|definition|instruction))?|evidence")
# These usually hold the solution or a description. Beside a prompt of a few words, they are what it asks about.
_SUBJECT_NAME = re.compile(r"code|function|equation|expression|formula|nums|numbers")
_WORDS_OF_A_BRIEF_PROMPT = 5
_OTHER_WORD = re.compile(
    # What gives the answer away
    r"answer|solution|sol|rationale|explanation|reasoning|reason|analysi|cot|thought|thinking|trace|trajectory|step"
    r"|proof|derivation|working|worked|equation|formula|hint|response|reply|output|completion|generation|attempt|result"
    r"|target|label|gold|golden|truth|gt|reference|expected|correct|incorrect|pred|prediction|chosen|rejected|code"
    r"|program|test|rubric|criteria|feedback|critique|support|supporting|evidence|distractor|reward|score|editorial"
    # What describes the row
    r"|id|uid|uuid|idx|index|key|hash|url|link|path|file|source|dataset|split|license|licence|author|citation|name|title"
    r"|date|year|level|difficulty|subject|topic|category|subcategory|type|tag|domain|field|subfield|ability|skill|task"
    r"|contest|competition|exam|language|lang|note|comment|meta|metadata|info|config|canary|original|raw|valid|length"
    r"|count|num|number|token|template|style|message|conversation"
)
_QUESTION_WORD = re.compile(
    r"question|problem|prompt|query|instruction|input|body|stem|statement|context|ctx|passage|paragraph|article|story"
    r"|document|background|table|figure|diagram|premise|hypothesi|sentence|option|choice|ending|candidate|history"
    r"|constraint|schema"
)
_PROSE = re.compile(r"\S\s+\S+\s+\S+\s+\S|[\u3040-\u30ff\u4e00-\u9fff]{6}")  # four words, or Chinese or Japanese
_STATES_AN_ANSWER = re.compile(r"\\boxed|####|<answer>|</think>|answer( is|:)", re.IGNORECASE)


def media_column(row: dict[str, Any]) -> str | None:
    """The name of the first column that holds an image, audio or video."""
    for name, value in row.items():
        if _has_media_name(name):
            if not (is_empty(value) or isinstance(value, int) or value in ("[]", "None", "null")):
                return name
        elif _is_media(value[0] if isinstance(value, list) and value else value):
            return name
    return None


def unseen_text_columns(columns: dict[str, Any], question: Chat, shown: Chat, answer: Any) -> list[str]:
    """The names of the columns whose text is not in the prompt, and is neither a solution nor metadata."""
    candidates = {
        name: texts for name, value in columns.items() if (texts := _question_texts(name, value, question, answer))
    }
    if not candidates:
        return []
    prompt = _compact(" ".join(str(message.get("content")) for message in as_messages(shown)))
    return [name for name, texts in candidates.items() if not all(_compact(text) in prompt for text in texts)]


@lru_cache(maxsize=4096)
def _has_media_name(name: str) -> bool:
    return bool(_MEDIA_NAME.fullmatch(folded(name)))


def _is_media(value: Any) -> bool:
    if isinstance(value, dict):  # as the `datasets` library stores a file
        return value.keys() in ({"bytes", "path"}, {"array", "path", "sampling_rate"}) and not is_empty(value)
    if not isinstance(value, str):
        return False
    return value.startswith(_DATA_URLS) or (value[-5:].lower().endswith(_MEDIA_SUFFIXES) and " " not in value)


def _question_texts(name: str, value: Any, question: Chat, answer: Any) -> list[str]:
    kind = _kind_of(name)
    if kind == "subject":
        words = question_of(question).split(maxsplit=_WORDS_OF_A_BRIEF_PROMPT)
        kind = "question" if len(words) <= _WORDS_OF_A_BRIEF_PROMPT else "other"
    if kind == "question" or _lists_the_options(name, value, answer):
        return list(_texts_in(parsed(value)))
    if kind == "other":
        return []
    texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
    return [] if any(_is_solution(text, answer) for text in texts) else list(filter(_PROSE.search, texts))


def _lists_the_options(name: str, value: Any, answer: Any) -> bool:
    """Whether the column is `answers` and lists options, as it does if the answer is a letter or an index into it."""
    if name.lower() != "answers" or not isinstance(options := parsed(value), list) or len(options) < 2:
        return False
    return bool(re.fullmatch(r"[A-J\d]", str(answer))) and str(answer) not in map(str, options)


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> Literal["question", "subject", "other", "unknown"]:
    if _QUESTION_NAME.fullmatch(folded(name)):
        return "question"
    if _SUBJECT_NAME.fullmatch(folded(name)):
        return "subject"
    if _UNCERTAIN_NAME.fullmatch(folded(name)):
        return "unknown"
    words = [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if any(map(_OTHER_WORD.fullmatch, words)):
        return "other"
    return "question" if any(map(_QUESTION_WORD.fullmatch, words)) else "unknown"


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "content" in value:  # a message, whose role is no text of the question
        yield from _texts_in(value["content"])
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(child)
    elif not (is_empty(value) or isinstance(value, bool) or value == "[]"):
        yield str(value)


def _is_solution(text: str, answer: Any) -> bool:
    return bool(_STATES_AN_ANSWER.search(text)) or text.rstrip(" .$\n").endswith(f" {answer}")


def _compact(text: str) -> str:
    return "".join(text.casefold().split())
