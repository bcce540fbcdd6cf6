"""Digests of the user's modules that a run depends on, so that an edit is noticed."""

import ast
import contextlib
import hashlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_NAMED = re.compile(r"([\w.]+):\w+")
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def with_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, and under "code" a digest of each module that they name as module:name.

    The user's own modules that those import count too, at any depth.
    """
    named = list(_named_modules(settings))
    digests: dict[str, str] = {}
    waiting, seen = list(named), {"piven_jax"}
    while waiting:
        if (name := waiting.pop()) in seen or name.startswith("piven_jax."):
            continue
        seen.add(name)
        if (path := _source_of(name)) is None:
            continue
        is_own = not any(map(path.is_relative_to, _LIBRARIES))
        if is_own or name in named:
            digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        if is_own:
            waiting += _imported_by(path, name)
    return {**settings, "code": dict(sorted(digests.items()))} if digests else dict(settings)


def _named_modules(value: Any) -> Iterator[str]:
    if isinstance(value, str) and (found := _NAMED.fullmatch(value)):
        yield found[1]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _named_modules(item)


def _spec_of(name: str) -> ModuleSpec | None:
    """Imports no package on the way to it, which for a library could take seconds."""
    parent = name.rpartition(".")[0]
    if not parent or parent in sys.modules:
        return importlib.util.find_spec(name)
    package = _spec_of(parent)
    folders = package and package.submodule_search_locations
    return PathFinder.find_spec(name, folders) if folders else None


def _source_of(name: str) -> Path | None:
    with contextlib.suppress(ImportError, KeyError, ValueError):
        spec = _spec_of(name)
        if spec and spec.origin and spec.origin.endswith(".py"):
            return Path(spec.origin).absolute()
    return None


def _imported_by(path: Path, name: str) -> Iterator[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # Importing it says so, with the file's name.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))
