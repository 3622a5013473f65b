"""Encoding prompts and observations as token ids. The model's own turns keep their sampled ids, and are not encoded."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatron_easyppo.data.chat_template import for_template, require_usable_arguments, template_sources
from megatron_easyppo.data.conversation import Chat, Observation, ToolCall, ToolResults, as_messages

_TURN, _REPLY = "what-the-model-wrote", "what-the-task-replied"
_END_OF_A_CALL = "<|eom_id|>"  # Llama 3.1 may end a tool call with this, in place of its usual end of a turn
_TAIL_TOKENS = 16  # kept from the end of an observation that is cut: enough for a closing tag or an exception's name
_FRAMING_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_ELEMENT = re.compile(r"(?P<opening>\s*<(?P<name>\w+)>)(?P<content>.*)(?P<closing></(?P=name)>\s*)", re.DOTALL)


class ChatFormat:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, apply_template: bool, template_args: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.has_template = apply_template and bool(tokenizer.chat_template)
        self.template_args = dict(template_args or {})
        require_usable_arguments(self.template_args, tokenizer, apply_template)

        special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        framing = {tokenizer.special_tokens_map.get(name) for name in _FRAMING_TOKENS}
        self.hidden_tokens: list[str] = [token for token in special if token in framing]
        """The special tokens that `decode` leaves out. Others, such as <answer>, reach the task and the reward."""
        self._hidden_ids = {special[token] for token in self.hidden_tokens}
        markers = self._role_markers()
        self._special = _any_of([*special, *markers])
        self._control = _any_of([*filter(self._is_control_text, special), *markers])
        self._added_ids = set(tokenizer.added_tokens_decoder)
        self._end_of_a_call = special.get(_END_OF_A_CALL)
        self._shown_roles: set[str] = set()

    @cached_property
    def reply_opening(self) -> str:
        """The text with which the chat template itself begins the model's message: "<think>" or nothing."""
        return "<think>" if self.render("?").rstrip().endswith("<think>") else ""

    def render(self, prompt: Chat, tools: Sequence[dict[str, Any]] = ()) -> str:
        if self.has_template:
            return self._template(as_messages(prompt), tools)
        return "\n\n".join(message["content"] for message in as_messages(prompt))

    def render_tool_call(self, call: ToolCall) -> str:
        """The text of a turn that makes this call, as the template writes it."""
        question = as_messages("?")
        function = {"name": call.name, "arguments": call.arguments}
        turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        schema = {"name": call.name, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
        if call.name not in self.render(question, [{"type": "function", "function": schema}]):
            raise ValueError("the chat template does not show tools")
        before, _, after = self._template([*question, {"role": "assistant", "content": _TURN}]).partition(_TURN)
        return self._template([*question, turn]).removeprefix(before).removesuffix(after)

    def encode_prompts(self, rendered: list[str]) -> list[list[int]]:
        """Tokenise rendered prompts without doubling the BOS token, which a chat template or the prompt may write."""
        options = {"add_special_tokens": not self.has_template, "return_attention_mask": False, "verbose": False}
        twice = [self.tokenizer.bos_token_id] * 2
        return [ids[1:] if ids[:2] == twice else ids for ids in self.tokenizer(rendered, **options)["input_ids"]]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self._hidden_ids])

    def decode_turn(self, tokens: list[int], stop_tokens: list[int]) -> str:
        """A turn's text. A final stop token is left out, unless it closes a tag that the text opens, like </answer>."""
        if tokens[-1] not in stop_tokens:
            return self.decode(tokens)
        text, ending = self.decode(tokens[:-1]), self.decode(tokens[-1:])
        closes_a_tag = ending.startswith("</") and ending.replace("</", "<", 1) in text
        return text + ending if closes_a_tag else text

    def encode_observation(
        self, observation: Observation, last_token: int, max_tokens: int, request: str = ""
    ) -> list[int]:
        """The tokens between a turn that ended in `last_token` and the next turn.

        The observation is cut to `max_tokens`. `request`, such as a request for a summary, is appended uncut.
        """

        def shortened(text: str) -> list[int]:
            return self._shortened(self._encode(self._escaped(whole_characters(text))), max_tokens)

        request_tokens = self._encode(f"\n\n{request}\n") if request else []
        if observation.role is None:
            return shortened(observation.text) + request_tokens
        single = {"role": observation.role, "content": observation.text}
        messages = [
            message | {"content": self._escaped(self.tokenizer.decode(shortened(message["content"])))}
            for message in (observation.messages if isinstance(observation, ToolResults) else [single])
        ]
        messages[-1]["content"] += self.tokenizer.decode(request_tokens)
        return self.encode_after_a_turn(self.render_after_a_turn(messages), last_token)

    def render_before_a_turn(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> str:
        """Like `render`, for a turn already taken. It works with no user message, which some templates refuse."""
        if not self.has_template or any(message["role"] == "user" for message in messages):
            return self.render(messages, tools)
        later = [{"role": "assistant", "content": _TURN}, *as_messages("?")]
        return self._template(messages + later, tools).partition(_TURN)[0] + (self.reply_opening and "<think>\n")

    def render_after_a_turn(self, messages: list[dict[str, Any]]) -> str:
        """The text from the end of one turn to the beginning of the next, with `messages` in between.

        It is rendered separately, because a template that is given a whole conversation may rewrite earlier turns.
        """
        if not self.has_template:
            return "".join(f"\n\n{message['content']}" for message in messages) + "\n\n"
        for message in messages:
            if (role := message["role"]) not in self._shown_roles and role != "assistant":
                if _REPLY not in self._after_a_turn([message | {"content": _REPLY}]):
                    raise ValueError(f"the chat template does not show a {role} message after the model's")
                self._shown_roles.add(role)
        return self._after_a_turn(messages)

    def encode_after_a_turn(self, rendered: str, last_token: int) -> list[int]:
        """Tokenise the text after a turn, without repeating the end-of-turn token if the model has sampled it."""
        tokens = self._encode(rendered)
        has_an_end = self.has_template and bool(tokens) and tokens[0] in self._added_ids
        return tokens[1:] if has_an_end and last_token in (tokens[0], self._end_of_a_call) else tokens

    def as_plain_text(self, text: str) -> str:
        """Break up control tokens, so that a tool's output that an agent quotes cannot end or begin a message."""
        return self._control.sub(_broken_up, text)

    def _role_markers(self) -> list[str]:
        """The added tokens that begin and end messages. DeepSeek's tokenizer does not mark all of them as special."""
        exchange = ""
        with suppress(Exception):  # a chat template can raise anything, which rendering a prompt will report
            exchange = self._after_a_turn(as_messages("?")) if self.has_template else ""
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        return [token for token in added if token.strip() and token in exchange and "think>" not in token]

    def _after_a_turn(self, messages: list[dict[str, Any]]) -> str:
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN}]
        return self._template(exchange + messages).partition(_TURN)[2]

    def _template(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = ()) -> str:
        return self.tokenizer.apply_chat_template(
            [for_template(message) for message in messages],
            tools=list(tools) or None,
            add_generation_prompt=True,
            tokenize=False,
            **self.template_args,
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _escaped(self, text: str) -> str:
        """Break up the special tokens that a tool's output spells, such as the one that ends a message.

        The tags that a task puts around the whole output, such as <information>, stay as they are.
        """
        opening = closing = ""
        if (element := _ELEMENT.fullmatch(text)) and not self._is_control_tag(element["name"]):
            opening, text, closing = element.group("opening", "content", "closing")
        return opening + self._special.sub(_broken_up, text) + closing

    def _is_control_tag(self, name: str) -> bool:
        return self._is_control_text(f"<{name}>") or self._is_control_text(f"</{name}>")

    def _is_control_text(self, token: str) -> bool:
        return any(token in text for text in (*self.hidden_tokens, *template_sources(self.tokenizer)))

    def _shortened(self, tokens: list[int], limit: int) -> list[int]:
        if len(tokens) <= limit:
            return tokens
        tail = self._encode(" ... ") + tokens[-_TAIL_TOKENS:] if limit >= 2 * _TAIL_TOKENS else []
        return tokens[: limit - len(tail)] + tail


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _broken_up(token: re.Match[str]) -> str:
    return f"{token[0][0]} {token[0][1:]}"


def whole_characters(text: str) -> str:
    """Replace the lone surrogates that a tool's output may hold, because a tokenizer fails on them."""
    return text.encode(errors="replace").decode()
