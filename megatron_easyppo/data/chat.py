"""Prompts and observations as token ids. What the model wrote never passes through here, so it keeps its own ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatron_easyppo.data.chat_template import for_template, require_usable_arguments, template_sources
from megatron_easyppo.data.conversation import Chat, Observation, as_messages

_TURN, _REPLY = "what-the-model-wrote", "what-the-task-replied"
_TAIL_TOKENS = 16  # of an observation that is cut: enough for a closing tag, or for the name of an exception
_FRAMING_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_ELEMENT = re.compile(r"(?P<opening>\s*<(?P<name>\w+)>)(?P<content>.*)(?P<closing></(?P=name)>\s*)", re.DOTALL)


class ChatFormat:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, apply_template: bool, template_args: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.has_template = apply_template and bool(tokenizer.chat_template)
        self._template_args = dict(template_args or {})
        require_usable_arguments(self._template_args, tokenizer, apply_template)

        special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        framing = {tokenizer.special_tokens_map.get(name) for name in _FRAMING_TOKENS}
        self.hidden_tokens: list[str] = [token for token in special if token in framing]
        """The special tokens that `decode` leaves out. Others, such as <answer>, reach the task and the reward."""
        self._hidden_ids = {special[token] for token in self.hidden_tokens}
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, prompt: Chat, tools: Sequence[dict[str, Any]] = ()) -> str:
        if self.has_template:
            return self._template(as_messages(prompt), tools)
        return "\n\n".join(message["content"] for message in as_messages(prompt))

    def encode_prompts(self, rendered: list[str]) -> list[list[int]]:
        """A template writes its own BOS token, and so does a prompt that had one applied beforehand."""
        options = {"add_special_tokens": not self.has_template, "return_attention_mask": False, "verbose": False}
        twice = [self.tokenizer.bos_token_id] * 2
        return [ids[1:] if ids[:2] == twice else ids for ids in self.tokenizer(rendered, **options)["input_ids"]]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self._hidden_ids])

    def decode_turn(self, tokens: list[int], stop_tokens: list[int]) -> str:
        """A final stop token is no part of the text, unless it closes a tag that the text opens, as </answer> may."""
        if tokens[-1] not in stop_tokens:
            return self.decode(tokens)
        text, ending = self.decode(tokens[:-1]), self.decode(tokens[-1:])
        closes_a_tag = ending.startswith("</") and ending.replace("</", "<", 1) in text
        return text + ending if closes_a_tag else text

    def encode_observation(
        self, observation: Observation, last_token: int, max_tokens: int, request: str = ""
    ) -> list[int]:
        """The tokens between a turn that ended in `last_token` and the next. `request` is added whole."""
        # A tool's output enters here, and may hold half a character, on which a tokenizer fails.
        text = observation.text.encode(errors="replace").decode()
        tokens = self._shortened(self._encode(self._defused(text)), max_tokens)
        request_tokens = self._encode(f"\n\n{request}\n") if request else []
        if observation.role is None:
            return tokens + request_tokens
        text = self._defused(self.tokenizer.decode(tokens)) + self.tokenizer.decode(request_tokens)
        if not self.has_template:
            return self._encode(f"\n\n{text}\n\n")
        if _REPLY not in self._after_a_turn(observation.role, _REPLY):
            raise ValueError(f"the chat template does not show a {observation.role} message after the model's")
        tokens = self._encode(self._after_a_turn(observation.role, text))
        ended_itself = tokens[0] == last_token and last_token in self.tokenizer.added_tokens_decoder
        return tokens[1:] if ended_itself else tokens

    def _after_a_turn(self, role: str, text: str) -> str:
        """Only this part is used: over a whole conversation, a template may rewrite earlier turns."""
        messages = [("user", "?"), ("assistant", _TURN), (role, text)]
        return self._template([{"role": role, "content": content} for role, content in messages]).partition(_TURN)[2]

    def _template(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = ()) -> str:
        return self.tokenizer.apply_chat_template(
            [for_template(message) for message in messages],
            tools=list(tools) or None,
            add_generation_prompt=True,
            tokenize=False,
            **self._template_args,
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _defused(self, text: str) -> str:
        """A tool's output may spell a special token, such as the one that ends a message.

        The tags that a task puts around the whole output, such as <information>, stay as they are.
        """
        opening = closing = ""
        if (element := _ELEMENT.fullmatch(text)) and not self._is_control_tag(element["name"]):
            opening, text, closing = element.group("opening", "content", "closing")
        return opening + self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text) + closing

    def _is_control_tag(self, name: str) -> bool:
        texts = [*self.hidden_tokens, *template_sources(self.tokenizer)]
        return any(tag in text for tag in (f"<{name}>", f"</{name}>") for text in texts)

    def _shortened(self, tokens: list[int], limit: int) -> list[int]:
        if len(tokens) <= limit:
            return tokens
        tail = self._encode(" ... ") + tokens[-_TAIL_TOKENS:] if limit >= 2 * _TAIL_TOKENS else []
        return tokens[: limit - len(tail)] + tail
