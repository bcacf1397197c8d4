"""The flags of every stack that this process can see, read once."""

import os
from collections.abc import Callable
from pathlib import Path

from kernelgate.flags import file, gpus, paths, prepared, source
from kernelgate.flags.packages import Installed
from kernelgate.flags.stack import Stack, identify

_NO_FLAGS = file.StackFlags(description={}, flags={}, basis={})


class StackTable:
    """One stack's flags. It reports what is wrong with them when they are first asked for."""

    def __init__(self, stack: Stack, installed: Installed, warn: Callable[[str], None]) -> None:
        self._installed, self._warn = installed, warn
        self._current: dict[str, bool] = {}
        self._entry, self.problem = _load(stack, installed)

    def value(self, name: str) -> file.FlagValue:
        if self.problem:
            self._warn(self.problem)
        value = self._entry["flags"].get(name, False)
        return value if value and self._is_current(name) else False

    def names(self) -> list[str]:
        return list(self._entry["flags"])

    def ranking(self, op: str, bucket: str) -> list[str]:
        """The variant that won the bucket, then the others that beat the baseline there."""
        winners = self.value(op)
        if not isinstance(winners, dict) or bucket not in winners:
            return []
        return [winners[bucket], *self._entry["basis"].get(op, {}).get("fallbacks", {}).get(bucket, [])]

    def _is_current(self, name: str) -> bool:
        if name not in self._current:
            basis = self._entry["basis"].get(name, {})
            changed = [
                package
                for package, version in basis.get("packages", {}).items()
                if self._installed.version(package) != version
            ]
            if "files" in basis and source.digest(basis["files"]) != basis.get("digest"):
                changed.append("its source")
            self._current[name] = not changed
            if changed:
                self._warn(f"the flag {name} is stale: {' and '.join(changed)} changed since it was set")
        return self._current[name]


class Table:
    def __init__(self, warn: Callable[[str], None]) -> None:
        installed = Installed()
        self._slots = gpus.visible()
        self._cpu = StackTable(identify(None, installed), installed, warn)
        if self._slots and not os.environ.get("KERNELGATE_FLAGS"):
            self._cpu.problem = ""  # `check` leaves the CPU stack of a GPU machine alone, so no file is expected
        models = {gpu[1:]: gpu for slot in self._slots for gpu in slot}
        self._models = {model: StackTable(identify(gpu, installed), installed, warn) for model, gpu in models.items()}

    def stacks(self, device: object) -> tuple[list[StackTable], bool]:
        """The stacks that must all agree for a flag to be on at `device`, and whether that list is final."""
        if device is None:
            return list(self._models.values()) or [self._cpu], True
        kind, index = _parse(device)
        if kind != "cuda":
            return [self._cpu], True
        if index is None:  # the current device, which may change from call to call
            if len(self._models) < 2 or (cuda := gpus.started_cuda()) is None:
                return list(self._models.values()), len(self._models) < 2
            return self.stacks(cuda.current_device())[0], False
        if not 0 <= index < len(self._slots):
            return [], True
        if len(self._slots[index]) > 1 and gpus.started_cuda() and len(now := gpus.visible()) == len(self._slots):
            self._slots = [new if set(new) <= set(old) else old for new, old in zip(now, self._slots, strict=True)]
        return [self._models[gpu[1:]] for gpu in self._slots[index]], len(self._slots[index]) == 1


def _parse(device: object) -> tuple[str, int | None]:
    if isinstance(device, int):
        return "cuda", device
    if isinstance(device, str):
        kind, colon, index = device.partition(":")
        if kind.isalpha() and (not colon or index.isdecimal()):
            return kind, int(index) if colon else None
        raise ValueError(f"{device!r} isn't a device; write it as 'cuda', 'cuda:1' or 'cpu'")
    if isinstance(getattr(device, "type", None), str):
        return device.type, device.index  # type: ignore[attr-defined]
    raise TypeError(f"a device is a torch.device, a string or a GPU's index, not a {type(device).__name__}")


def _load(stack: Stack, installed: Installed) -> tuple[file.StackFlags, str]:
    try:
        if exported := os.environ.get("KERNELGATE_FLAGS", "").strip():
            return _read(Path(exported).expanduser(), stack)
        home = paths.home()
    except RuntimeError as error:  # a user with no home folder, as in some containers
        return _NO_FLAGS, f"the flags can't be found ({error}); set KERNELGATE_HOME"
    entry, problem = _read(paths.flags_file(home, stack.id), stack)
    if (over := prepared.find(home, stack.id, installed.version)) is None:
        return entry, problem
    basis = {name: kept for name, kept in entry["basis"].items() if name not in over["flags"]} | over["basis"]
    return file.StackFlags(description=over["description"], flags=entry["flags"] | over["flags"], basis=basis), ""


def _read(path: Path, stack: Stack) -> tuple[file.StackFlags, str]:
    try:
        stacks = file.read(path)
    except FileNotFoundError:
        return _NO_FLAGS, f"there are no flags for this stack at {path}"
    except (OSError, ValueError) as error:
        return _NO_FLAGS, f"the flags file {path} can't be used: {error}"
    if stack.id not in stacks:
        return _NO_FLAGS, f"the flags file {path} has nothing for this stack ({stack.id})"
    return stacks[stack.id], ""
