"""Pickles of plain data and NumPy arrays. They are much faster than JSON, and reading one runs no code from it."""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np


class RunLengthEncoded:
    """Wraps an array so that it is pickled as runs of equal numbers, and is read back as the plain array."""

    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers = numbers

    def __reduce__(self) -> tuple[Callable, tuple[np.ndarray, np.ndarray]]:
        numbers = self._numbers
        starts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
        return np.repeat, (numbers[starts], np.diff(starts, append=len(numbers)))


def pickled(data: Any) -> bytes:
    return pickle.dumps(data, protocol=5)  # whose form of an array is the one that the reader allows


def read_pickles(path: Path) -> Iterator[Any]:
    """Yield each object of a file that holds one or more pickles, end to end."""
    with path.open("rb") as file:
        while file.peek(1):
            yield _ArrayUnpickler(file).load()


class _NumberType:
    """Stands for a dtype. A real one would let a pickle describe an array of pointers to Python objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, and not of numbers")

    def __setstate__(self, state: tuple) -> None:
        _version, byte_order, *_ = state
        self.dtype = self.dtype.newbyteorder(byte_order)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "dtype":
                return _NumberType
            case "numpy", "_frombuffer":
                return lambda data, kind, shape, *_: np.frombuffer(data, kind.dtype).reshape(shape)
            case "numpy", "scalar":
                return lambda kind, data: np.frombuffer(data, kind.dtype).item()
            case "numpy", "repeat":
                return lambda numbers, counts: np.repeat(numbers, counts)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is neither plain data nor an array")
