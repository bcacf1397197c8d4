"""The flags of every stack that this process can see, read once."""

import functools
import sys
from collections.abc import Callable

from kernelgate.flags import file, gpus, graphs, source
from kernelgate.flags.loading import Found, Loader
from kernelgate.flags.packages import Installed
from kernelgate.flags.stack import identify


class StackTable:
    """One stack's flags. It reports what is wrong with them when they are first asked for."""

    def __init__(self, found: Found, installed: Installed, warn: Callable[[str], None]) -> None:
        self._installed, self._warn = installed, warn
        self.found, self.problem = found, found.problem

    def value(self, name: str) -> file.FlagValue:
        return self._usable(name)[0]

    def ranking(self, op: str, bucket: str) -> list[str]:
        """The variant that won the bucket, then the others that beat the baseline there."""
        winners, basis = self._usable(op)
        if not isinstance(winners, dict) or bucket not in winners:
            return []
        return [winners[bucket], *basis.get("fallbacks", {}).get(bucket, [])]

    @functools.cached_property
    def with_graph_entries(self) -> set[str]:
        """The ops that have an answer for captured calls, in any version."""
        entry = self.found.entry
        earlier = [(op, one["value"]) for op, versions in entry.get("earlier", {}).items() for one in versions.values()]
        flags = [*entry["flags"].items(), *earlier]
        return {op for op, value in flags if isinstance(value, dict) and any(map(graphs.is_entry, value))}

    def outdated(self, op: str) -> dict[str, str]:
        """The variants whose optional package has changed or gone since they were checked, each with what it was."""
        checked = self.version(op)[1].get("from_packages", {})
        pins = {name: release.partition("==") for name, release in checked.items()}
        return {name: checked[name] for name, pin in pins.items() if self._installed.version(pin[0]) != pin[2]}

    def failed(self, op: str) -> list[str]:
        """The variants that were wrong, crashed or hung. That stands, stale or not, until a check clears them."""
        return self.version(op)[1].get("failed", [])

    def is_pinned(self, op: str) -> bool:
        """Whether it has a pin to its baseline, in any bucket."""
        return self.found.entry["basis"].get(op, {}).get("pinned", False)

    def limit(self, op: str, bucket: str, variant: str) -> int | None:
        """The most elements that a tensor argument may have, if the check couldn't reach the top of the bucket."""
        return self.version(op)[1].get("limits", {}).get(bucket, {}).get(variant)

    def first_order(self, op: str) -> list[str]:
        """The variants with no trustworthy second derivative."""
        return self.version(op)[1].get("first_order", [])

    def autocast_casts(self, op: str) -> dict[str, dict[str, list[str]]]:
        """By bucket and autocast's dtype, the casts by which a call under autocast becomes one of that bucket."""
        return self.version(op)[1].get("autocast", {})

    def changed(self, name: str) -> str:
        """What makes a flag stale, if anything does."""
        return self._changed(name, self.version(name)[1])

    def version(self, name: str) -> tuple[file.FlagValue, file.Basis]:
        """The flag of the version whose source and packages are here, or else the latest."""
        entry = self.found.entry
        latest = entry["flags"].get(name, False), entry["basis"].get(name, {})
        earlier = entry.get("earlier", {}).get(name, {}).values()
        if earlier and self._changed(name, latest[1]):
            files = {
                path for basis in (latest[1], *(one["basis"] for one in earlier)) for path in basis.get("files", [])
            }
            for one in earlier:
                # A file that only another version rests on, if it is here, is code that this one's check never saw.
                unseen = files.difference(one["basis"].get("files", []))
                if not self._changed(name, one["basis"]) and not any(map(source.locate, unseen)):
                    return one["value"], one["basis"]
        return latest

    def _usable(self, name: str) -> tuple[file.FlagValue, file.Basis]:
        """As `version`, but a stale flag is off, with a warning."""
        if self.problem:
            self._warn(self.problem)
        value, basis = self.version(name)
        if value and (changed := self._changed(name, basis)):
            self._warn(f"the flag {name} is stale: {changed} changed since it was set")
            return False, basis
        return value or False, basis

    def _changed(self, name: str, basis: file.Basis) -> str:
        packages = basis.get("packages", {})
        changed = [package for package, version in packages.items() if self._installed.version(package) != version]
        if "files" in basis:
            from kernelgate.flags import provenance  # slow to import, and most features rest on no files

            if provenance.differs(name, basis["files"], str(basis.get("digest"))):
                changed.append("its source")
        return " and ".join(changed)


class Table:
    def __init__(self, warn: Callable[[str], None]) -> None:
        if forget := getattr(sys.modules.get("kernelgate.flags.provenance"), "forget", None):
            forget()
        installed = Installed()
        loader = Loader(installed)

        def table(gpu: gpus.Gpu | None) -> StackTable:
            return StackTable(loader.load(identify(gpu, installed)), installed, warn)

        self._slots = gpus.visible()
        self._cpu = table(None)
        if self._slots and self._cpu.found.absent:
            self._cpu.problem = ""  # `check` leaves the CPU stack of a GPU machine alone, so no flags are expected
        models = {gpu[1:]: gpu for slot in self._slots for gpu in slot}
        self._models = {model: table(gpu) for model, gpu in models.items()}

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
