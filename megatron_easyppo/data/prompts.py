"""Prompts as the token ids that the model is shown, kept on disk."""

import os
import pickle
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_easyppo.data.conversation import Problem


@dataclass(frozen=True)
class Prompt:
    id: str
    tokens: list[int]
    problem: Problem


class PromptFile:
    """One data file's prompts, kept in a temporary file that all data files share. Each costs 24 bytes of memory."""

    def __init__(self, path: Path, spool: Any) -> None:
        self.path, self._spool = path, spool
        self._spans, self.lengths = array("q"), array("i")
        self.overlong = 0
        self.sources: Counter[str] = Counter()
        self.by_source: dict[str, array[int]] = defaultdict(partial(array, "i"))  # the indices of the prompts
        self.warnings: Counter[str] = Counter()  # the number of rows that each warning concerns
        self.unseen_columns: dict[str, None] = {}  # an ordered set of the columns whose text the model is not shown
        self.rows_with_unseen_text = 0

    def append(self, name: str, tokens: list[int], pickled_problem: bytes, source: str) -> None:
        self.by_source[source].append(len(self))
        start = self._spool.tell()
        self._spans.extend([start, self._spool.write(pickle.dumps((name, tokens, pickled_problem)))])
        self.lengths.append(len(tokens))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Prompt:
        start, size = self._spans[2 * index], self._spans[2 * index + 1]
        name, tokens, problem = pickle.loads(os.pread(self._spool.fileno(), size, start))
        return Prompt(name, tokens, pickle.loads(problem))

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))
