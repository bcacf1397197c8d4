"""Which files make up a piece of code: its module, the helpers that it imports, and their CUDA sources and headers."""

import ast
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelgate.flags import source
from kernelgate.flags.source import KERNEL_SUFFIXES

_STACK = {"torch", "triton", "numpy", *sys.stdlib_module_names}


def of_functions(functions: Iterable[object]) -> list[str]:
    unwrapped = (getattr(function, "func", function) for function in functions if function is not None)
    return of_modules(getattr(function, "__module__", None) or "" for function in unwrapped)


def of_modules(modules: Iterable[str]) -> list[str]:
    """Names as `flags.source` takes them. Imports are followed within a module's own package or folder."""
    files: set[str] = set()
    for start in set(modules):
        top = start.partition(".")[0]
        for root in [] if top in _STACK else source.roots(top):
            shared = root.name in ("site-packages", "dist-packages")
            queue, seen = [start], set()
            while queue:
                module = queue.pop()
                foreign = shared and module.partition(".")[0] != top
                if module in seen or foreign or _is_machinery(module) or (path := _file(root, module)) is None:
                    continue
                seen.add(module)
                imports, data = _read(root, path)
                files |= {file.relative_to(root).as_posix() for file in (path, *data)}
                queue += imports
    return sorted(files)


def _is_machinery(module: str) -> bool:
    return module == "kernelgate" or module.startswith("kernelgate.flags")


def _file(root: Path, module: str) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


@functools.cache
def _read(root: Path, path: Path) -> tuple[list[str], list[Path]]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return [], []
    named = [
        Path(os.path.normpath(path.parent / node.value))  # links stay unresolved: a candidate is made of them
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(KERNEL_SUFFIXES)
        if len(node.value) < 200 and node.value.isprintable()
    ]
    inside = [file for file in named if file.is_relative_to(root)]
    folders = {path.parent, *(file.parent for file in inside if file.is_file())}
    data = [
        file for folder in folders for file in folder.iterdir() if file.suffix in KERNEL_SUFFIXES and file.is_file()
    ]
    return list(_imports(tree, root, ".".join(path.relative_to(root).parts[:-1]))), _with_includes(root, data)


def _with_includes(root: Path, sources: list[Path]) -> list[Path]:
    """A header is looked for from the file that names it. The compiler's own search path isn't known here."""
    found, queue = set(sources), list(sources)
    while queue:
        for header in _includes(queue.pop()):
            if header not in found and header.is_relative_to(root) and header.is_file():
                found.add(header)
                queue.append(header)
    return list(found)


@functools.cache
def _includes(file: Path) -> list[Path]:
    try:
        names = source.includes(file.read_bytes())
    except OSError:
        return []
    return [Path(os.path.normpath(file.parent / name)) for name in names if name.endswith(KERNEL_SUFFIXES)]


def _imports(tree: ast.AST, root: Path, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            # Taking a submodule from a package doesn't depend on everything else that the package imports.
            yield from (f"{module}.{a.name}" if _file(root, f"{module}.{a.name}") else module for a in node.names)
