"""The source files of a user's reward, task, loss or estimator. They are parsed, and never imported."""

import ast
import os
import re
import site
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megatron_easyppo.config.values import names_mcp_servers
from megatron_easyppo.weights.checksums import file_checksum

# {config key: {name of the user's code: {path: checksum}}}. The named file comes first, and then what it imports.
Sources = dict[str, dict[str, dict[str, str]]]

CODE_KEYS = (
    *("task.name", "task.by_source", "task.tools", "task.reward"),
    *("advantage.estimator", "actor.loss", "critic.loss"),
)
# Images often install the large libraries from checkouts, which would pass for the user's own code.
_NEVER_FOLLOWED = {*sys.stdlib_module_names, "megatron_easyppo", "megatron", "torch", "transformers", "vllm"}
_PARENTS_ON_THE_PATH = 4


def read_sources(settings: dict[str, Any]) -> Sources:
    """Hash the source files of the user's code that `settings`, a flattened config, names."""
    sources: Sources = {}
    for key in CODE_KEYS:
        value = settings[key]
        for name in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
            if parts := split_name(key, name):
                sources.setdefault(key, {})[name] = {str(path): file_checksum(path) for path in _files_of(parts[0])}
    return sources


def edited_files(key: str, then: Sources, now: Sources) -> list[str]:
    """Return the source files of `key` that have been edited, removed or added."""
    old, new = ({entry for files in own.get(key, {}).values() for entry in files.items()} for own in (then, now))
    return sorted({path for path, _ in old ^ new})


def split_name(key: str, name: str | None) -> tuple[str, str] | None:
    """Split a name into its file or module, and its function or class. Return None for a built-in name."""
    if not name or (key == "task.tools" and names_mcp_servers(name)):
        return None
    if key == "task.reward" and (":" not in name or name.endswith(".py")):
        return name, "compute_score"
    source, _, function = name.rpartition(":" if ":" in name else ".")
    return (source, function) if source else None


def _files_of(source: str) -> list[Path]:
    """The named file, and the user's own modules that it imports, directly or not. Empty if it cannot be found."""
    folders = list(
        filter(_is_users_folder, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *_editable_installs()])
    )
    package = ""
    if source.endswith(".py"):
        files = [Path(source)] if Path(source).is_file() else []
        folders.append(str(Path(source).parent))
    else:
        package = source.partition(".")[0]
        files = _module_files(source, _installed_in(package))[::-1]
    for file in files:  # the loop appends to this list
        tree = _parse(file)
        folders += _added_to_the_path(tree, file)
        for module, level in _imports(tree):
            top = module.partition(".")[0]
            if level:
                found = _module_files(module, [str(parent) for parent in file.parents[level - 1 : level]])
            elif top == package:
                found = _module_files(module, _installed_in(package))
            else:
                found = [] if top in _NEVER_FOLLOWED else _module_files(module, folders)
            files += [path for path in found if path not in files]
    return files


def _editable_installs() -> list[str]:
    """Return the folders of editable installs. They are not taken from `sys.path`, which differs between processes."""
    lists = [file for folder in site.getsitepackages() for file in sorted(Path(folder).glob("*.pth"))]
    return [line for file in lists for line in file.read_text().splitlines() if line.startswith("/")]


def _is_users_folder(folder: str) -> bool:
    """Whether a folder has no installed libraries, which are not hashed: they are large, and an upgrade is no edit."""
    return bool(folder) and not any(Path(folder).glob("*.dist-info"))


def _installed_in(package: str) -> list[str]:
    """The folders that Python would import a top-level module from. Finding that one's spec does not import it."""
    with suppress(ImportError, ValueError):
        if package not in _NEVER_FOLLOWED and (spec := find_spec(package)):
            places = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
            return [str(Path(place).parent) for place in places]
    return []


def _module_files(module: str, folders: list[str]) -> list[Path]:
    """Return the files that importing `module` would run: each package's `__init__.py`, and then the module."""
    files = []
    for part in module.split("."):
        if not part or not (spec := PathFinder.find_spec(part, folders)):
            break
        if spec.origin:
            files.append(Path(spec.origin))
        folders = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]
    return files


def _parse(file: Path) -> ast.Module:
    """Parse a file. Invalid Python counts as an empty module, since whatever imports it will report the mistake."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(file.read_bytes())
    return ast.Module([], [])


def _imports(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Each name that may be a module's, with the number of dots before it. Imports inside functions count too."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((alias.name, 0) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((f"{module}.{alias.name}" if module else alias.name, level) for alias in names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                args=[ast.Constant(value=str(module)), *_],
            ):
                yield module, 0


def _added_to_the_path(tree: ast.Module, file: Path) -> list[str]:
    """The folders that a file may have put on `sys.path`: its own, a few above, and those that it names in them."""
    if b"sys.path" not in file.read_bytes():
        return []
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    names = ["", *(text for text in texts if re.fullmatch(r"[\w./ -]{1,200}", text))]
    folders = (os.path.normpath(base / name) for base in file.parents[:_PARENTS_ON_THE_PATH] for name in names)
    return [folder for folder in dict.fromkeys(folders) if os.access(folder, os.X_OK) and _is_users_folder(folder)]
