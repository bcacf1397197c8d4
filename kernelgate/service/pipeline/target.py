"""A stack that a run is working on."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict, Unpack

from kernelgate.flags import overrides
from kernelgate.protocol import AnyTask, LibrariesFound, Task
from kernelgate.service.core.errors import BadInput, Unfinished, suggest
from kernelgate.service.core.records import Catalogue, FeatureInfo, OpInfo, Result, StackInfo
from kernelgate.service.core.report import Entry, Report
from kernelgate.service.execution.executors import Answers, Job
from kernelgate.service.execution.gpus import was_busy
from kernelgate.service.execution.host import Machine
from kernelgate.service.execution.stacks.runtime import Runtime
from kernelgate.service.pipeline.checked_code import CheckedCode
from kernelgate.service.run import Run
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.flags import Flag, FlagStore
from kernelgate.service.store.schema import FlipRow
from kernelgate.service.workspace import Workspace


class OutOfTime(Unfinished):
    """The target's `deadline` has passed. What was gathered until then is stored."""


class JobOptions(TypedDict, total=False):
    """The fields of a `Job` that a stage chooses."""

    modules: Sequence[str]
    flags: bytes
    all_gpus: bool
    variables: Mapping[str, str]
    untimed: bool
    torch: bool


@dataclass
class Target:
    machine: Machine
    stack: StackInfo
    runtime: Runtime
    report: Report
    catalogue: Catalogue = field(default_factory=Catalogue)
    modules: list[str] = field(default_factory=list)  # the watchlist's, less those that can't be imported
    unimportable: dict[str, Result] = field(default_factory=dict)
    libraries: LibrariesFound = field(default_factory=LibrariesFound)
    asked: set[str] = field(default_factory=set)  # the features that this run has probed
    unusable: str = ""  # why torch can't run here
    code: CheckedCode = field(default_factory=CheckedCode)
    deadline: float = math.inf  # by time.monotonic; no result is waited for after it

    @property
    def run(self) -> Run:
        return self.machine.run

    @property
    def workspace(self) -> Workspace:
        return self.machine.workspace

    @property
    def evidence(self) -> EvidenceStore:
        return EvidenceStore(self.workspace.db, self.stack.id)

    @property
    def flags(self) -> FlagStore:
        return FlagStore(self.workspace.db, self.stack.id)

    def execute(
        self,
        stage: str,
        tasks: Sequence[AnyTask],
        *,
        moot: Callable[[AnyTask], bool] | None = None,
        seconds: float = 0,
        probing: bool = False,
        **job: Unpack[JobOptions],
    ) -> Iterator[tuple[AnyTask, Result]]:
        """`moot` is asked when a task's turn comes, and may pass it over. With `probing`, probes get their packages."""
        progress = self.run.progress

        def pending() -> Iterator[AnyTask]:
            for task in tasks:
                if moot and moot(task):
                    progress.advance()
                else:
                    yield task

        if tasks:
            progress.begin(f"{stage} ({self.runtime.label})" if self.runtime.label else stage, len(tasks))
            for answer in self._execute(pending(), seconds, probing, job):
                progress.advance()
                yield answer
                if time.monotonic() > self.deadline:
                    raise OutOfTime("the time budget is spent")

    @contextlib.contextmanager
    def conversation(
        self, *, probing: bool, seconds: float = 0, **job: Unpack[JobOptions]
    ) -> Iterator[Callable[[Task], Result]]:
        """One process, which waits between tasks."""
        waiting: list[Task] = []

        def ask(task: Task) -> Result:
            waiting.append(task)
            return next(results)[1]

        with contextlib.closing(self._execute(iter(waiting.pop, None), seconds, probing, job)) as results:
            yield ask

    def ops(self, names: Sequence[str]) -> list[OpInfo]:
        """The ops with these full or short names, or all of them. A benchmark's name is passed over.

        So is an op whose source can't be fingerprinted, since no evidence could be tied to it.
        """
        return [op for op in self.named_ops(names) if not op.unverifiable]

    def named_ops(self, names: Sequence[str]) -> list[OpInfo]:
        known = {op.name: op for op in self.catalogue.ops}
        benchmarks = [benchmark.name for benchmark in self.catalogue.benchmarks]
        chosen: dict[str, OpInfo] = {}
        for name in names:
            found = overrides.matching(name, known)
            if len(found) > 1:
                raise BadInput(f"{name} may mean {' or '.join(found)}; give the full name")
            if not found and name not in benchmarks and not self.unimportable:
                choices = [*known, *map(overrides.short_name, known), *benchmarks]
                raise BadInput(f"no op is named {name!r}; {suggest(name, choices)}")
            chosen |= {name: known[name] for name in found}
        return list((chosen if names else known).values())

    def required_by(self, ops: Sequence[OpInfo]) -> list[FeatureInfo]:
        names = {name for op in ops for variant in op.variants for name in variant.requires}
        return [feature for feature in self.catalogue.features if feature.name in names]

    def features(self, op_names: Sequence[str]) -> list[FeatureInfo]:
        """Those that these ops require, or all of them."""
        return self.required_by(self.ops(op_names)) if op_names else self.catalogue.features

    def set_flag(self, flag: Flag, reasons: str | dict[str, str]) -> list[FlipRow]:
        flips = self.flags.set(self.run.id, flag, reasons)
        self.report.flips += map(flip_entry, flips)
        return flips

    def _execute(self, tasks: Iterable[AnyTask], seconds: float, probing: bool, more: JobOptions) -> Answers[AnyTask]:
        machine = self.machine
        seconds = max(seconds, machine.workspace.watchlist.limits.job_seconds)
        helpers = machine.probe_dependencies(self.runtime) if probing and self.stack.gpu else []
        gpu, gpus, busy = self.stack.gpu, machine.gpus, False
        pending: Iterator[AnyTask] = map(self.code.expect, tasks)
        while True:
            job = Job(pending, self.stack, seconds, path=machine.workspace.module_path, helpers=helpers, **more)
            if gpu and gpus.waits and (busy or not probing):
                gpus.await_idle(gpu, seen_busy=busy)
            used = self.stack.gpus if job.all_gpus else [gpu] if gpu else []
            with gpus.hold(used), contextlib.closing(self.runtime.run(job)) as answers:
                for task, result in answers:
                    if busy := gpus.waits and was_busy(result):
                        break  # the process ends, so that the other work has its memory while we wait
                    yield task, self.code.accept(task, result, self.evidence)
                else:
                    return
            pending = itertools.chain([task], pending)


def flip_entry(flip: FlipRow) -> Entry:
    fields = ("flag", "bucket", "old", "new", "taken_back", "reason")
    return {"stack": flip.stack_id, **{name: getattr(flip, name) for name in fields}}
