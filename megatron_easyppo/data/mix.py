"""The training files as one list of prompts, mixed as `data.weights` says."""

import logging
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

import numpy as np

from megatron_easyppo.data.order import Order
from megatron_easyppo.data.prompts import Prompt, PromptFile
from megatron_easyppo.errors import UserError

log = logging.getLogger(__name__)

MOST_REPORTED_SOURCES = 64  # some data sets give every row its own data source, such as a URL


class Mix:
    def __init__(self, files: dict[str, PromptFile], weights: dict[str, float], seed: int) -> None:
        """The keys of `files` are the files' names as `named_files` gives them, which are usually their stems."""
        self._files = list(files.values())
        self._starts = list(accumulate(map(len, self._files), initial=0))
        of_files = {name: np.arange(len(files[name])) + start for name, start in zip(files, self._starts, strict=False)}
        of_sources = self._by_source()
        # A file may also be named with its suffix or its folder.
        names = {
            name: next((own for own, file in files.items() if _refers_to(name, own, file)), None) for name in weights
        }
        self._is_by_file = bool(weights) and not weights.keys() <= of_sources.keys() and all(names.values())
        parts = of_files if self._is_by_file else of_sources
        shares = {str(names[name]): own for name, own in weights.items()} if self._is_by_file else weights
        if not weights:
            self._order = Order([np.arange(self._starts[-1])], [1], seed)
            self.size = self._starts[-1]  # the number of prompts in an epoch
        elif shares.keys() == parts.keys() and len(shares) == len(weights):
            used = sorted(name for name in parts if shares[name])
            self._order = Order([parts[name] for name in used], [shares[name] for name in used], seed)
            self.size = sum(len(parts[name]) for name in used)
        else:
            raise UserError(
                f"data.weights names {_first_names(weights)}, but must name either each file of data.train "
                f"({_first_names(of_files)}) or each of their data sources ({_first_names(of_sources)}). "
                "A weight of 0 leaves one out"
            )
        self._reports_parts = 1 < len(parts) <= MOST_REPORTED_SOURCES
        if len(parts) > MOST_REPORTED_SOURCES:
            log.warning("data.train has %d data sources, which is too many to log metrics for each", len(parts))

    def prompts(self, position: int, count: int) -> list[Prompt]:
        places = ((index, bisect_right(self._starts, index) - 1) for index in self._order.indices(position, count))
        return [self._files[file][index - self._starts[file]] for index, file in places]

    def source_of(self, prompt: Prompt) -> str | None:
        """The file or data source under which the prompt's metrics are also logged, or None if they are not."""
        if not self._reports_parts:
            return None
        return prompt.id.rpartition(":")[0] if self._is_by_file else str(prompt.problem.data_source)

    def _by_source(self) -> dict[str, np.ndarray]:
        pieces = defaultdict(list)
        for file, start in zip(self._files, self._starts, strict=False):
            for source, indices in file.by_source.items():
                pieces[source].append(np.array(indices, np.int64) + start)
        return {source: np.concatenate(own) for source, own in pieces.items()}


def _refers_to(given: str, name: str, file: PromptFile) -> bool:
    return given == name or f"/{file.path.absolute()}".endswith(f"/{given.removeprefix('./')}")


def _first_names(names: dict) -> str:
    return ", ".join(list(names)[:12]) + (", ..." if len(names) > 12 else "")
