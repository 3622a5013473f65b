"""Runs inside two sandboxes, on whichever Python 3 they have: the tests in one, and the solution in the other.

Only plain data crosses between them. So a solution cannot read the tests, end them early, or return an object that
equals everything.
"""

import builtins
import os
import pickle
import re
import sys
import traceback
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from pathlib import Path
from typing import IO, Any

BROKEN_TESTS = 3  # the exit status when the tests themselves are at fault
_LAZY = (Iterator, KeysView, ValuesView, ItemsView)  # they cross as lists
_PLAIN = {
    "builtins": ("set", "frozenset", "complex", "bytearray", "range", "int", "float", "str", "list", "tuple", "dict"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def _execute(file: str, names: Any) -> None:
    exec(compile(Path(file).read_bytes(), file, "exec"), names)


def serve(name: str, incoming: IO[bytes], outgoing: IO[bytes]) -> int:
    names: Any = {"__name__": "solution"}
    _execute("stub.py", names)
    _execute("main.py", names)
    while True:
        arguments, keywords = pickle.load(incoming)
        try:
            result = names[name](*arguments, **keywords)
            reply = (None, [*result] if isinstance(result, _LAZY) else result)
        except Exception as error:
            reply = (type(error).__name__, None)  # type: ignore[assignment]
        pickle.dump(reply, outgoing)
        outgoing.flush()


def test(name: str, incoming: IO[bytes], outgoing: IO[bytes]) -> int:
    calls = 0

    def candidate(*arguments: Any, **keywords: Any) -> Any:
        nonlocal calls
        calls += 1
        try:
            pickle.dump((arguments, keywords), outgoing)
            outgoing.flush()
            raised, result = _PlainData(incoming).load()
        except Exception:
            os._exit(1)  # past any handler in the tests
        if raised is None:
            return result
        kind = getattr(builtins, str(raised), None)
        raise kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception

    names: Any = {"__name__": "tests"}
    try:
        _execute("stub.py", names)
        names[name] = candidate
        _execute("main.py", names)
        if "check" in names and not re.search(rb"(?m)^check\(", Path("main.py").read_bytes()):
            names["check"](candidate)
    except Exception as error:
        traceback.print_exc()
        lacks_a_module = isinstance(error, ImportError) and error.name  # one that the solution raised has no name
        return 1 if calls and not lacks_a_module else BROKEN_TESTS
    return 0 if calls else BROKEN_TESTS


if __name__ == "__main__":
    # The channel leaves the standard streams, so that either side may print.
    channel = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.exit({"serve": serve, "test": test}[sys.argv[1]](sys.argv[2], *channel))
