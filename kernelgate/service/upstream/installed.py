"""What the user's torch brings with it. "Released" and "comes with your torch" are different answers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelgate.flags import libraries
from kernelgate.flags.packages import normalise
from kernelgate.service.core.errors import KernelgateError
from kernelgate.service.upstream import requirements
from kernelgate.service.upstream.contents.release import Contents
from kernelgate.service.upstream.cuda_sources import family
from kernelgate.service.upstream.locate import Locator


@dataclass
class Installed:
    description: Mapping[str, str]  # the stack's
    locator: Locator
    _contents: dict[str, Contents | None] = field(default_factory=dict)

    def has(self, package: str, symbol: str) -> bool | None:
        """None if the installed release can't be looked inside."""
        if "torch" not in self.description:
            return None
        release = self._release(package)
        if not release:
            return None if release is None else False
        contents = self._look(release)
        return contents.has(symbol) if contents else None

    def _release(self, package: str) -> str | None:
        """The one that is installed, or that torch pins. Empty if it brings none, and None if that can't be told."""
        for name, version in self.description.items():
            if _family(name) == _family(package):
                return f"{name}=={version}"
        if release := libraries.from_conda(package, self.description):
            return f"{package}=={release}"
        if self.description["torch"].endswith("+cpu"):
            return ""
        if (torch := self._look(f"torch=={self.description['torch']}")) is None:
            return None
        if not (pin := _pin(torch, package)) and (toolkit := _pin(torch, "cuda-toolkit")):
            # Recent releases pin CUDA's parts by way of this package.
            return _pin(parts, package) if (parts := self._look(toolkit)) else None
        return pin

    def _look(self, release: str) -> Contents | None:
        if release not in self._contents:
            self._contents[release] = None
            # A build such as +cpu may be on no index that we know. Another build of it has the same names.
            for spelling in dict.fromkeys((release, re.sub(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", "", release))):
                try:
                    self._contents[release] = self.locator.contents(spelling)
                    break
                except KernelgateError:
                    continue
        return self._contents[release]


def _family(package: str) -> str:
    return family(normalise(package))


def _pin(contents: Contents, package: str) -> str:
    named = (each for each in requirements.parsed(contents.requires) if _family(each.name) == _family(package))
    return next(filter(None, map(requirements.pin, named)), "")
