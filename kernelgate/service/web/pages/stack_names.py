"""Stacks by names that people can tell apart."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from kernelgate.service.reports.queries.stacks import Stack

_MAIN = ("torch", "triton")
_HISTORY = 12  # stacks


class Named(Stack):
    twin: bool = False  # another has the same device and software, so its name needs its id
    elsewhere: bool = False  # this machine has been looked at, and has other stacks

    @property
    def has_gpu(self) -> bool:
        return "gpu" in self.description

    @property
    def device(self) -> str:
        return self.description.get("gpu") or self.description.get("cpu", "an unknown device")

    @property
    def short_device(self) -> str:
        return self.description.get("gpu", "CPU").removeprefix("NVIDIA ")

    @property
    def versions(self) -> list[str]:
        found = [f"{name} {self.description[name]}" for name in _MAIN if name in self.description]
        laid_over = [spec.replace("==", " ").removeprefix("nvidia-") for spec in (self.candidate or "").split()]
        found += [spec for spec in laid_over if spec.partition(" ")[0] not in _MAIN]
        return [*(found or ["no torch"]), *([self.id[-6:]] if self.twin else [])]

    @property
    def software(self) -> str:
        return ", ".join(self.versions)

    @property
    def on_its_device(self) -> str:
        """Its name among stacks that all have the same device."""
        return self.software + (" (candidate)" if self.candidate else "")

    @functools.cached_property
    def label(self) -> str:
        return f"{self.short_device}, {self.on_its_device}"

    @property
    def searchable(self) -> str:
        return " ".join([self.id, self.kind, self.label, *self.description.values()]).lower()

    @property
    def kind(self) -> str:
        if self.candidate:
            return "candidate"
        if self.elsewhere:
            return "earlier, or elsewhere"
        return "installed here" if self.own and not self.node_count else "installed"

    @property
    def with_options(self) -> list[str]:
        """What a command needs to be about this stack."""
        return [word for spec in (self.candidate or "").split() for word in ("--with", spec)]


def name_all(stacks: Sequence[Stack], own: Sequence[str]) -> dict[str, Named]:
    found = {stack.id: Named(**vars(stack), elsewhere=bool(own) and not stack.own) for stack in stacks}
    by_label = defaultdict(list)
    for stack in found.values():
        by_label[stack.short_device, stack.on_its_device].append(stack)
    for stack in (stack for alike in by_label.values() for stack in alike if len(alike) > 1):
        stack.twin = True
    return found


def comparable(stacks: Iterable[Named], stack: Named) -> list[str]:
    """It, and the stacks that were last seen on the same kind of device. Only their times can be compared."""
    alike = [one for one in stacks if one.hardware == stack.hardware]
    return [one.id for one in sorted(alike, key=lambda one: (one is stack, one.last_seen))[-_HISTORY:]]


def ticks(stacks: Sequence[Named]) -> list[str]:
    """For a chart's axis: what sets each apart from the one before it."""
    found = []
    for index, stack in enumerate(stacks):
        other = stacks[index - 1 if index else min(1, len(stacks) - 1)]
        differing = [name for name, version in stack.description.items() if other.description.get(name) != version]
        name = next((name for name in (*_MAIN, *differing) if name in differing), None)
        words = f"{name} {stack.description[name]}" if name else stack.versions[0]
        found.append(words.removeprefix("nvidia-").removeprefix("cuda-"))
    return found
