"""Compiling with Inductor from nothing, reading what it wrote, and leaving the process as it was."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from kernelgate.probes import triton_code

_environment: dict[str, str] = {}


@dataclass
class Work:
    """What Inductor did. It is complete once the block has ended."""

    ptx: str = ""
    source: str = ""
    timed: list[str] = field(default_factory=list)  # the choices that autotuning ran, such as `triton_mm_0`

    @property
    def instructions(self) -> tuple[str, ...]:
        return tuple(re.findall(r"^\s+(?:@!?%\w+\s+)?([a-z][\w.:]+)\s", self.ptx, re.MULTILINE))


@contextlib.contextmanager
def from_nothing() -> Iterator[Work]:
    """With one thread, Inductor starts no pool of processes, which is slow to start and would outlive the probe."""
    triton_code.need_compiler()
    import torch
    from torch._inductor import config, select_algorithm
    from torch._inductor.utils import fresh_cache

    work = Work()

    def note(timings: dict[Any, float], *_: object) -> None:
        work.timed += [choice.name for choice, time in timings.items() if time < float("inf")]

    torch.compiler.reset()
    with _own_environment(), fresh_cache(), config.patch(compile_threads=1):
        select_algorithm.add_feedback_saver(note)
        try:
            yield work
        finally:
            select_algorithm.clear_feedback_savers()
            torch.compiler.reset()  # frees the memory of any CUDA graphs
        cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        work.ptx = "\n".join(file.read_text() for file in sorted(cache.rglob("*.ptx"), key=lambda file: file.name))
        work.source = "\n".join(file.read_text() for file in cache.rglob("*.py"))


@contextlib.contextmanager
def _own_environment() -> Iterator[None]:
    """Inductor points Triton at another ptxas, once and for good. Only the probes that use Inductor should see that."""
    outside = dict(os.environ)
    with mock.patch.dict(os.environ, _environment):
        try:
            yield
        finally:
            _environment.update(os.environ.items() - outside.items())
