"""How much a release would download, found without downloading it."""

import asyncio
import contextlib
from collections.abc import Iterator

from kernelgate.service.core.errors import KernelgateError
from kernelgate.service.execution.host import Machine
from kernelgate.service.upstream import http, requirements
from kernelgate.service.upstream.contents.release import Wheel
from kernelgate.service.upstream.specs import Spec

HEAD_SECONDS = 15.0


def size(machine: Machine, spec: Spec) -> int:
    """The bytes of its wheel, and of each that it pins and that isn't installed. What can't be found counts as 0."""
    total = 0
    for release in dict.fromkeys([spec.text, *_pins(machine, spec.text, set())]):
        with contextlib.suppress(KernelgateError, OSError, ValueError):
            wheel = machine.workspace.locator.wheel(release)
            total += wheel.size or (0 if machine.workspace.options.offline else asyncio.run(_length(wheel)))
    return total


def _pins(machine: Machine, release: str, extras: set[str]) -> Iterator[str]:
    try:
        lines = machine.workspace.locator.contents(release).requires
    except KernelgateError:
        return
    for requirement in requirements.parsed(lines):
        if not (pinned := requirements.pin(requirement)) or not requirements.applies(requirement, extras):
            continue
        installed = machine.installed.environment.version_of(requirement.name)
        if not installed or not requirement.specifier.contains(installed, prereleases=True):
            yield pinned
        if requirement.extras and not extras:  # torch pins CUDA's parts by way of cuda-toolkit's extras
            yield from _pins(machine, pinned, requirement.extras)


async def _length(wheel: Wheel) -> int:
    async with (
        contextlib.aclosing(http.Client(connect=10, silence=10, files=True)) as client,
        client.stream(wheel.location, {}, seconds=HEAD_SECONDS, method="HEAD") as reply,
    ):
        return int(reply.headers.get("Content-Length", 0)) if reply.is_success else 0
