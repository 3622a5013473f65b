"""What a chat template is given: the user's values for its variables, and messages in the form that it expects."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import jinja2
import jinja2.meta
from transformers import PreTrainedTokenizerBase

from megatron_easyppo.data.values import parsed
from megatron_easyppo.errors import UserError

_GIVEN_BY_TRANSFORMERS = {"messages", "conversations", "raise_exception", "strftime_now"}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own, which Jinja does not know


def template_sources(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The source text of each of the tokenizer's chat templates. It may have a separate one for prompts with tools."""
    template = tokenizer.chat_template or {}
    return list(template.values()) if isinstance(template, dict) else [template]


def require_usable_arguments(names: Iterable[str], tokenizer: PreTrainedTokenizerBase, apply_template: bool) -> None:
    """Refuse the names in data.template_args that would have no effect, since Jinja ignores them silently."""
    for name in names:
        if not (apply_template and tokenizer.chat_template):
            reason = "the model has no chat template" if apply_template else "data.apply_chat_template is false"
            raise UserError(f"data.template_args would have no effect, since {reason}")
        reserved = _GIVEN_BY_TRANSFORMERS | {"self", *inspect.signature(tokenizer.apply_chat_template).parameters}
        if name in reserved:
            hint = "; give each row a `tools` column instead" if name == "tools" else ""
            raise UserError(f"data.template_args: {name} is set by apply_chat_template itself{hint}")
        variables = {variable for source in template_sources(tokenizer) for variable in _variables(source)} - reserved
        if name not in variables:
            raise UserError(
                f"data.template_args: the model's chat template never reads {name}; "
                f"it reads {', '.join(sorted(variables)) or 'no variable that can be set'}"
            )


def for_template(message: dict[str, Any]) -> dict[str, Any]:
    """The message as chat templates expect it: no null fields, no empty `tool_calls`, and arguments as objects."""
    message = {name: value for name, value in message.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return message


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The tool call with its arguments as an object. OpenAI's API writes them as JSON text."""
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(call["function"])}
    if isinstance(arguments := call.get("arguments"), str):
        return call | {"arguments": {} if arguments.strip() in ("", "{}") else parsed(arguments)}
    return call


def _variables(source: str) -> set[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        return jinja2.meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))
    except jinja2.TemplateError as error:
        raise UserError(f"the model's chat template cannot be read: {error}") from None
