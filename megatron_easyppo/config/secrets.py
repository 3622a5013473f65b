"""The redaction of API keys and passwords from everything that the package writes or prints."""

import json
import logging
import re
from typing import Any

PLACEHOLDER = "REDACTED"

# These hold names of data sources and text for the model, in which a "key" is no secret.
_PLAIN_TEXT_KEYS = ("task.by_source", "task.summary_request", "data.prompt_template")

# How the name of a secret ends. The tokens of a vocabulary are no secrets.
_NAME_END = (
    r"(?:(?<![a-z])(?:key|pass|pwd|auth|sig|jwt)|(?-i:Key)|(?:api|app|auth|access|secret|private)key|api[-_]?keys"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!end_)(?<!start_)(?<!per[-_])token"
    r"|secret|password|passwd|authorization|signature|credentials?)"
)
_SECRET_NAME = re.compile(rf"{_NAME_END}$", re.IGNORECASE)
# Each pattern matches what stands before a secret as its first group, and then the secret.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)(?:[^\s/]{1,4096}|[^\s/:@]{1,256}:(?!\d+/)[^\s@]{1,256})(?=@)",  # https://user:password@host
        rf"([?&;](?:code|[\w.-]{{0,64}}?{_NAME_END})=)[^\s&#'\"]+",  # https://host/?api_key=secret
        rf"(--[\w.-]{{0,64}}?{_NAME_END}(?:=|['\"], ['\"]| (?!-)))[^\s'\"]+",  # --hf-token=secret, or as two words
        rf"(task\.args\.[\w.-]{{0,64}}?{_NAME_END}=)[^\s'\"]+",  # task.args.api_key=secret
        rf"({_NAME_END}\\?['\"]: ?\\?['\"])[^'\"\\]+",  # {"password": "secret"}
    )
]


def without_secrets(value: Any) -> Any:
    """A text, or a config's value, with a placeholder for each key and password in it."""
    if isinstance(value, str):
        for pattern in _PATTERNS:
            value = pattern.sub(rf"\1{PLACEHOLDER}", value)
        return value
    if isinstance(value, dict):
        return {name: PLACEHOLDER if _is_secret(name, item) else without_secrets(item) for name, item in value.items()}
    return _arguments_without_secrets(value) if isinstance(value, list) else value


def settings_without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Redact the secrets in a config's values, which are given by dotted key."""
    return {key: value if key in _PLAIN_TEXT_KEYS else without_secrets(value) for key, value in settings.items()}


def holds_placeholder(value: Any) -> bool:
    """Whether the placeholder stands where a secret would, and not just somewhere in a text."""
    renamed = json.loads(json.dumps(value).replace(PLACEHOLDER, "x"))
    return PLACEHOLDER in str(value) and PLACEHOLDER in str(without_secrets(renamed))


def _is_secret(name: Any, value: Any) -> bool:
    """Whether a mapping's entry is a secret, which may be a text, a number, a list or a mapping."""
    return type(value) in (str, int, list, dict) and bool(_SECRET_NAME.search(str(name)))


def _arguments_without_secrets(words: list[Any]) -> list[Any]:
    """Redact a command line, in which all words between a flag and the next one are that flag's values."""
    hidden, follows_secret_flag = [], False
    for word in words:
        if isinstance(word, str) and word.startswith("--"):
            follows_secret_flag = bool(_SECRET_NAME.search(word)) and "=" not in word
            hidden.append(without_secrets(word))
        else:
            hidden.append(PLACEHOLDER if follows_secret_flag else without_secrets(word))
    return hidden


def keep_secrets_out_of_logs() -> None:
    """Apply `without_secrets` to every message that this process logs, those of libraries included."""
    make_record = logging.getLogRecordFactory()

    def make_safe_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        try:
            message = record.getMessage()
        except Exception:  # `logging` reports a malformed message itself, without raising in its caller
            return record
        if (safe := without_secrets(message)) != message:
            record.msg, record.args = safe, ()
        return record

    logging.setLogRecordFactory(make_safe_record)
