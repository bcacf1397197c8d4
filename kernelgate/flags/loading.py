"""Where a stack's flags come from: KERNELGATE_FLAGS, or else the pulled file, or else this machine's own checks."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from kernelgate.flags import file, paths, prepared
from kernelgate.flags.packages import Installed
from kernelgate.flags.stack import Stack

_NO_FLAGS = file.StackFlags(description={}, flags={}, basis={})


class Found(NamedTuple):
    entry: file.StackFlags = _NO_FLAGS
    problem: str = ""
    absent: bool = False  # nothing is broken, but this stack has no flags there
    reasons_files: tuple[Path, ...] = ()

    def reasons(self) -> dict[str, str]:
        """Why features are off. An export says so itself; the state folder keeps that apart from the flags."""
        entry = _NO_FLAGS if self.reasons_files else self.entry
        for path in self.reasons_files:
            with contextlib.suppress(OSError, ValueError, KeyError):
                entry = prepared.laid_over(entry, file.read(path)[path.stem])
        return entry.get("reasons", {})


class Loader:
    """It reads a file once, so that all of a process's stacks see one version of it."""

    def __init__(self, installed: Installed) -> None:
        self._installed = installed
        self._files: dict[Path, dict[str, file.StackFlags]] = {}

    def load(self, stack: Stack) -> Found:
        try:
            if exported := paths.exported_file():
                return self._read(exported, stack)
            home = paths.home()
        except RuntimeError as error:  # a user with no home folder, as in some containers
            return Found(problem=f"the flags can't be found ({error}); set KERNELGATE_HOME")
        pulled = None
        if os.path.exists(paths.pulled_file(home)):  # noqa: PTH110 (Path.exists raises for a folder that is closed)
            pulled = self._read(paths.pulled_file(home), stack)
            if not pulled.absent:
                return pulled
        own, ids = self._read(paths.flags_file(home, stack.id), stack, own=True), [stack.id]
        if over := prepared.find(home, stack.id, self._installed.version):
            own = Found(prepared.laid_over(own.entry, over))
            ids.append(prepared.extend(stack, prepared.packages_of(over)).id)
        if pulled and own.absent:
            return pulled
        return own._replace(reasons_files=tuple(paths.reasons_file(home, one) for one in ids))

    def _read(self, path: Path, stack: Stack, *, own: bool = False) -> Found:
        try:
            if path not in self._files:
                self._files[path] = file.read(path)
        except FileNotFoundError:
            return Found(problem=f"there are no flags for this stack at {path}", absent=own)
        except (OSError, ValueError) as error:
            return Found(problem=f"the flags file {path} can't be used: {error}")
        stacks = self._files[path]
        candidates = (stacks[name] for name in sorted(stacks) if name.startswith(f"{stack.id}+"))
        if over := prepared.choose(candidates, self._installed.version):
            return Found(prepared.laid_over(stacks.get(stack.id, _NO_FLAGS), over))
        if stack.id not in stacks:
            return Found(problem=f"the flags file {path} has nothing for this stack ({stack.id})", absent=True)
        return Found(stacks[stack.id])
