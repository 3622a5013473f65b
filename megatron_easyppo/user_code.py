"""Functions that a config names, in the user's own files or modules."""

import hashlib
import importlib.util
import pkgutil
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_easyppo.errors import UserError

_PREFIX = "easyppo_user_"  # of the module name under which a user's file runs


def load_function(path: str) -> Callable[..., Any]:
    """From FILE.py:FUNCTION, MODULE:FUNCTION or MODULE.FUNCTION."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    is_file = source.endswith(".py") or "/" in source
    if is_file and not (source.endswith(".py") and Path(source).is_file()):
        raise UserError(f"{source} is not a Python file; expected FILE.py:FUNCTION")
    try:
        module = _run_file(source) if is_file else pkgutil.resolve_name(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"importing it raised {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{source} has no function {name}")
    return function


def imported_sources() -> dict[str, int]:
    """A checksum of each user's file that this process has run, and of the modules imported from their folders."""
    folders = {Path(str(module.__file__)).parent for name, module in sys.modules.items() if name.startswith(_PREFIX)}
    files = (
        Path(file) for module in list(sys.modules.values()) if (file := getattr(module, "__dict__", {}).get("__file__"))
    )
    own = [file for file in files if not folders.isdisjoint(file.parents) and "site-packages" not in file.parts]
    return {str(file): zlib.crc32(file.read_bytes()) for file in own if file.is_file()}


@cache
def _run_file(file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{_PREFIX}{hashlib.sha256(file.encode()).hexdigest()[:8]}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).parent))  # it may import its neighbours
    spec.loader.exec_module(module)
    return module
