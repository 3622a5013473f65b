"""Functions that a config names, in the user's own files or modules."""

import importlib.util
import os
import pkgutil
import sys
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from megatron_easyppo.errors import UserError

# A user's file runs as a submodule of this one, whose name spells the file's path. So a process that the user's code
# spawns can import the file by that name, as it must to unpickle one of its functions.
_PREFIX = f"{__name__}.file_"
__path__: list[str] = []


class _UserFileFinder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        file = Path(os.fsdecode(bytes.fromhex(name.removeprefix(_PREFIX))))
        sys.path.append(str(file.parent))  # it may import its neighbours
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_UserFileFinder)


def load_function(path: str) -> Callable[..., Any]:
    """Import the function that `path` names as FILE.py:FUNCTION, MODULE:FUNCTION or MODULE.FUNCTION."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    is_file = source.endswith(".py") or "/" in source
    if is_file and not (source.endswith(".py") and Path(source).is_file()):
        raise UserError(f"{source} is not a Python file; expected FILE.py:FUNCTION")
    try:
        module = (
            importlib.import_module(_PREFIX + os.fsencode(source).hex()) if is_file else pkgutil.resolve_name(source)
        )
    except (Exception, SystemExit) as error:
        raise UserError(f"importing it raised {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{source} has no function {name}")
    return function


def imported_sources() -> dict[str, int]:
    """A checksum of each user's file that this process has run, and of the modules imported from their folders."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") or "" for name, module in list(sys.modules.items())}
    folders = tuple(f"{Path(file).parent}/" for name, file in files.items() if name.startswith(_PREFIX))
    own = [Path(file) for file in files.values() if file.startswith(folders) and "/site-packages/" not in file]
    return {str(file): zlib.crc32(file.read_bytes()) for file in own if file.is_file()}
