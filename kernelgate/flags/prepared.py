"""Flags that were prepared for a release of a package that is no part of a stack's id.

A candidate with such a package has the installed stack's id, and mustn't change that stack's flags. So it gets the id
`STACK+HASH` and a file of its own, which lookups lay over the stack's once those very versions are installed.
"""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from kernelgate.flags import file, paths
from kernelgate.flags.stack import Stack


def extend(stack: Stack, packages: Mapping[str, str]) -> Stack:
    if not packages:
        return stack
    text = " ".join(f"{name}=={version}" for name, version in sorted(packages.items()))
    return Stack(f"{stack.id}+{hashlib.sha256(text.encode()).hexdigest()[:8]}", stack.description | {"with": text})


def plain_id(stack_id: str) -> str:
    return stack_id.partition("+")[0]


def packages_of(entry: file.StackFlags | None) -> dict[str, str]:
    pins = (pin.partition("==") for pin in (entry["description"].get("with", "") if entry else "").split())
    return {name: version for name, _, version in pins}


def find(home: Path, stack_id: str, version_of: Callable[[str], str | None]) -> file.StackFlags | None:
    """Of the prepared flags that fit what is installed, those that name the most packages."""
    fitting = []
    for path in sorted(paths.flags_file(home, stack_id).parent.glob(f"{stack_id}+*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            entry = file.read(path)[stack_id]
            packages = packages_of(entry)
            if packages and all((version_of(name) or "") == version for name, version in packages.items()):
                fitting.append(entry)
    return max(fitting, key=lambda entry: len(packages_of(entry)), default=None)
