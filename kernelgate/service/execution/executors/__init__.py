"""Executors run JSON jobs in a stack's own interpreter."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic

from kernelgate.protocol import AnyTask
from kernelgate.service.core.records import Result, StackInfo

Answers = Generator[tuple[AnyTask, Result], None, None]


@dataclass(frozen=True)
class Job(Generic[AnyTask]):
    tasks: Iterable[AnyTask]
    stack: StackInfo | None  # None for a job that needs no torch, and sees the GPUs that the user sees
    seconds: float  # for each task
    modules: Sequence[str] = ()  # imported first
    path: Sequence[str] = ()  # where else to look for modules
    flags: bytes = b""  # the flags file that lookups in the job read
    helpers: Sequence[str] = ()  # folders of what probes need and the stack lacks
    all_gpus: bool = False  # it sees each GPU that has the stack, and not just the first
    variables: Mapping[str, str] = field(default_factory=dict)
    untimed: bool = False  # so its groups may run side by side, and its results come in any order
    torch: bool = True  # with a stack, it is imported before the first task
