"""Sample episodes with the critic's value and the advantage of each sampled token, as the report reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from megatron_easyppo.runs.folder import abridged

type Decode = Callable[[list[int]], str]

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@dataclass(frozen=True)
class Part:
    """A piece of a segment: text that the model was shown, or its own turn with each token's value and advantage."""

    text: str = ""
    tokens: list[str] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class InspectedEpisode:
    prompt_id: str
    reward: float
    truncated: bool
    segments: list[list[Part]]


def segment_parts(
    decode: Decode, tokens: np.ndarray, mask: np.ndarray, values: np.ndarray, advantages: np.ndarray
) -> list[dict[str, Any]]:
    """Split a segment into the texts that the model was shown and the tokens that it sampled, as fields of `Part`.

    `values` and `advantages` have one entry for each action.
    """
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(tokens)]
    parts: list[dict[str, Any]] = []
    actions = 0
    for start, end in pairwise(edges):
        if not mask[start]:
            parts.append({"text": abridged(decode(tokens[start:end].tolist()))})
            continue
        own, actions = slice(actions, actions + end - start), actions + end - start
        numbers = {"values": values[own].astype(float).round(5), "advantages": advantages[own].astype(float).round(5)}
        parts.append({"tokens": _texts(tokens[start - 1 : end].tolist(), decode), **numbers})
    return parts


def _texts(tokens: Sequence[int], decode: Decode) -> list[str]:
    """Return the text that each token after the first adds. A character of several tokens belongs to the last."""
    texts, context, written = [], 0, 1  # tokens are decoded from `context` on, as a space depends on what precedes it
    for end in range(2, len(tokens) + 1):
        text = decode(list(tokens[context:end]))
        if text.endswith("\ufffd") and end - written < _LONGEST_CHARACTER and end < len(tokens):
            texts.append("")
            continue
        before = decode(list(tokens[context:written]))
        texts.append(text[len(before) :] if text.startswith(before) else decode(list(tokens[written:end])))
        context, written = written, end
    return texts
