"""Prompts and observations as token ids. What the model wrote never passes through here, so it keeps its own ids."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatron_easyppo.tasks.interface import Chat, Observation

_TURN, _REPLY = "what-the-model-wrote", "what-the-task-replied"
_TAIL_TOKENS = 16  # of an observation that is cut: enough for a closing tag, or for the name of an exception


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, apply_template: bool) -> None:
        self.tokenizer = tokenizer
        self._has_template = apply_template and bool(tokenizer.chat_template)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, prompt: Chat) -> str:
        if self._has_template:
            return self._template([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)

    def encode_prompts(self, rendered: list[str]) -> list[list[int]]:
        """A template writes its own BOS token, and so does a prompt that had one applied beforehand."""
        options = {"add_special_tokens": not self._has_template, "return_attention_mask": False, "verbose": False}
        twice = [self.tokenizer.bos_token_id] * 2
        return [ids[1:] if ids[:2] == twice else ids for ids in self.tokenizer(rendered, **options)["input_ids"]]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def encode_observation(
        self, observation: Observation, last_token: int, max_tokens: int, request: str = ""
    ) -> list[int]:
        """The tokens between a turn that ended in `last_token` and the next. `request` is added whole."""
        tokens = self._shortened(self._encode(self._defused(observation.text)), max_tokens)
        tokens += self._encode(f"\n\n{request}\n") if request else []
        if observation.role is None:
            return tokens
        text = self._defused(self.tokenizer.decode(tokens))
        if not self._has_template:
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

    def _template(self, messages: list[dict[str, Any]]) -> str:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _defused(self, text: str) -> str:
        """A tool's output may spell a special token, such as the one that ends a message, or hold half a character."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def _shortened(self, tokens: list[int], limit: int) -> list[int]:
        if len(tokens) <= limit:
            return tokens
        tail = self._encode(" ... ") + tokens[-_TAIL_TOKENS:] if limit >= 2 * _TAIL_TOKENS else []
        return tokens[: limit - len(tail)] + tail
