"""Checks of prompts against the chat template: is it applied twice, and does it leave out a part of the prompt?"""

import re
from functools import lru_cache
from typing import Any

from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.conversation import Chat, Problem, as_messages, mentions

# Prompts may have been rendered for another model than this one.
_USUAL_MARKERS = (
    "<|im_start|>", "<|start_header_id|>", "<|begin_of_text|>", "<|user|>", "<|system|>", "<|assistant|>", "[INST]",
    "<start_of_turn>", "<bos>", "<|start|>", "<\uff5cUser\uff5c>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
_TOOL, _CALL = "the_offered_tool", "the_called_tool"
_TOOL_SCHEMA = {"name": _TOOL, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_TOOL_CALL = {"id": "123456789", "type": "function", "function": {"name": _CALL, "arguments": {}}}
_ALREADY_TEMPLATED = "if the prompts already have their chat template, set data.apply_chat_template=false"

type Outline = tuple[tuple[str, bool], ...]  # each message's role, and whether it has tool calls


class ChatReview:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._left_out = lru_cache(maxsize=1024)(self._find_left_out)
        conversation = self._render_outline((("user", False), ("assistant", False), ("user", False)), False) or ""
        markers = [*_USUAL_MARKERS, *self._control_tokens_in(conversation)]
        self._marker = re.compile("|".join(map(re.escape, markers)))
        # Some templates mark a turn with plain words, such as "ASSISTANT:".
        header = conversation.partition(_placeholder(0))[2].partition(_placeholder(1))[0].strip()
        self._assistant_header = header if any(map(str.isalpha, header)) else None

    def review(self, problem: Problem, shown: Chat) -> list[str]:
        """A row's warnings, each worded to follow "3 of 10 rows". `shown` is the prompt as the task presents it."""
        messages = as_messages(shown)
        self._refuse_rendered_prompt(problem.prompt, shown)
        outline = tuple((message["role"], bool(message.get("tool_calls"))) for message in messages)
        warnings = self._left_out(outline, bool(problem.tools))
        if self._format.has_template and (marker := self._marker_in(messages)):
            return [*warnings, f"hold {marker!r}, with which a chat template marks messages; {_ALREADY_TEMPLATED}"]
        return warnings

    def _refuse_rendered_prompt(self, prompt: Chat, shown: Chat) -> None:
        starts = (self._marker.match(message["content"].lstrip()) for message in as_messages(prompt))
        marker = next((start[0] for start in starts if start), None)
        if not (marker and mentions(shown, marker)):
            return
        if self._format.has_template:
            raise ValueError(
                f"the prompt begins with {marker!r}, so a chat template would be applied twice; {_ALREADY_TEMPLATED}"
            )
        if not self._marker.match(as_messages(shown)[0]["content"].lstrip()):
            raise ValueError(
                f"the prompt already has a chat template, so the task's instruction or a system message would stand "
                f"outside it, before {marker!r}; write that text into the prompt, or give the prompt as messages"
            )

    def _marker_in(self, messages: list[dict[str, Any]]) -> str | None:
        for message in messages:
            if isinstance(text := message.get("content"), str):  # a user's task may return other content
                if marker := self._marker.search(text):
                    return marker[0]
                if self._assistant_header and text.rstrip().endswith(self._assistant_header):
                    return self._assistant_header
        return None

    def _control_tokens_in(self, conversation: str) -> list[str]:
        """The added tokens that mark this conversation's messages, except tags like <think> that a prompt may name."""
        added = {token.content for token in self._format.tokenizer.added_tokens_decoder.values()}
        closing_tags = {token for token in added if token.startswith("</")}
        tags = (closing_tags | {tag.replace("</", "<") for tag in closing_tags}) - set(self._format.hidden_tokens)
        # Some tokenizers add runs of spaces, or plain words, as tokens.
        return [token for token in sorted(added - tags) if token.startswith(("<", "[")) and token in conversation]

    def _find_left_out(self, outline: Outline, has_tools: bool) -> list[str]:
        if (text := self._render_outline(outline, has_tools)) is None:
            return []
        parts = [
            f"a {role} message"
            for index, (role, has_calls) in enumerate(outline)
            if not has_calls and _placeholder(index) not in text
        ]
        if any(has_calls for _, has_calls in outline) and _CALL not in text:
            parts.append("tool calls")
        if has_tools and _TOOL not in text:
            parts.append("tools")
        cause = "the model's chat template does not show" if self._format.has_template else "only a chat template shows"
        return [
            f"have {part}, which {cause}, so that part is left out; use a model whose template shows it "
            "(model.path), or put it into the question (data.prompt_template)"
            for part in dict.fromkeys(parts)
        ]

    def _render_outline(self, outline: Outline, has_tools: bool) -> str | None:
        """Render a conversation of this shape with placeholder texts, since a template may trim or escape real ones."""
        messages = [
            {"role": role, "content": _placeholder(index), "tool_calls": [_TOOL_CALL] if has_calls else None}
            for index, (role, has_calls) in enumerate(outline)
        ]
        try:
            return self._format.render(messages, [{"type": "function", "function": _TOOL_SCHEMA}] if has_tools else [])
        except Exception:  # if the template refuses the real prompt too, that is reported with its row
            return None


def _placeholder(index: int) -> str:
    return f"text-{index}-of-the-prompt"
