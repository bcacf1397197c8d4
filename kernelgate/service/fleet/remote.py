"""Interpreters on a node. Each knows how it was made, so it is made again when its lease moves."""

import base64
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kernelgate.flags import candidate_overlay
from kernelgate.protocol import AnyTask, Task
from kernelgate.service.core.errors import NotInstallable
from kernelgate.service.core.records import Result, StackInfo
from kernelgate.service.core.report import Report
from kernelgate.service.execution.executors import Answers, Job
from kernelgate.service.execution.stacks.candidates import Candidates
from kernelgate.service.execution.stacks.cooldown import MinAges
from kernelgate.service.execution.stacks.runtime import Environment, Runtime
from kernelgate.service.execution.stacks.shipped import Shipped
from kernelgate.service.fleet import plan, shipping
from kernelgate.service.fleet.link import Lost
from kernelgate.service.fleet.node_lease import CALL_SECONDS, Json, Moved, NodeLease
from kernelgate.service.upstream.specs import Spec
from kernelgate.status import FAILURES, Status

_BUILD_SECONDS = 8 * 3600  # the installer has limits of its own
_CHUNK_BYTES = 8 << 20
_TIMED = ("time", "sample", "benchmark", "workload")
_MAY_BE_UNKNOWN = ("probe", "compile", "check", "time", "benchmark")  # of any other, it would read as a broken stack


@dataclass(eq=False, kw_only=True)
class NodeRuntime(Runtime):
    lease: NodeLease
    report: Report
    make: Callable[[], Json]  # on the lease's node
    _agent: int | None = None
    _made: Json = field(default_factory=dict)
    _places: list[Environment] = field(default_factory=list)  # as each node that it has been on has it

    @classmethod
    def installed(cls, lease: NodeLease, report: Report, scratch: Path) -> "NodeRuntime":
        runtime = cls(
            lease.node.python, scratch, lease=lease, report=report, make=lambda: lease.installed | {"number": 0}
        )
        runtime.environment = lease.node.environment
        return runtime

    @cached_property
    def shipped(self) -> list[Shipped]:
        return self.environment.shipped

    @contextlib.contextmanager
    def derived(self, label: str, make: Callable[[], Json]) -> Iterator["NodeRuntime"]:
        runtime = NodeRuntime("", self.scratch, self, label, lease=self.lease, report=self.report, make=make)
        self.lease.persist(runtime.number)
        made = runtime._made
        runtime.python, runtime.environment, runtime.asked = made["python"], runtime._places[0], made["asked"]
        runtime.rebuilt = dict.fromkeys(made["rebuilt"], "")
        try:
            yield runtime
        finally:
            self.lease.end(runtime._agent, runtime._made["number"])

    def number(self) -> int:
        """What the agent knows it by."""
        if (agent := self.lease.connect()) != self._agent:
            try:
                made = self.make()
            except NotInstallable as error:
                if not self._places:
                    raise
                raise Lost(f"on node {self.lease.node.name}, where the job had to move, {error}") from None
            environment = Environment.model_validate(made["environment"])
            if self._places and plan.software(environment) != plan.software(self._places[0]):
                raise Lost(
                    f"on node {self.lease.node.name}, where the job had to move, {self.label} has other packages"
                )
            self._agent, self._made = agent, made
            self._places.append(environment)
        return int(self._made["number"])

    def stacks(self, devices: str | None = None) -> list[StackInfo]:
        """Only the lease's. Its UUIDs stay those of the plan, and a job is given the real ones when it starts."""
        planned = self.lease.assignment.stack
        if self.base is None:
            description = {name: value for name, value in planned.description.items() if name != "with"}
            return [
                planned.model_copy(update={"id": candidate_overlay.plain_id(planned.id), "description": description})
            ]

        def ask() -> Json:
            number = self.number()
            return self.lease.call("stacks", runtime=number, devices=self.lease.node.stack(planned.id).gpu or "")

        found = StackInfo.model_validate(self.lease.persist(ask)["stacks"][0])
        if planned.gpu and not found.gpu:
            raise Lost(f"node {self.lease.node.name} has lost its GPU")
        return [found.model_copy(update={"gpu": planned.gpu, "gpus": planned.gpus})]

    def starting_ahead(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # the next job may go to another node

    def run(self, job: Job[AnyTask]) -> Answers[AnyTask]:
        """A result is given once: only the task that was in hand when a node was lost is asked again."""
        lease, dropped, imports = self.lease, set[str](), list[Task]()
        pending = (task for task in job.tasks if task.get("group") not in dropped)
        task = next(pending, None)
        while task:
            try:
                with self._started(job, timed=task["kind"] in _TIMED) as step:
                    for earlier in imports:  # the tasks after them rely on what they left in the process
                        step(earlier)
                    while task:
                        result = step(task)
                        lease.losses *= lease.paired
                        if result.status in FAILURES and "group" in task:
                            dropped.add(task["group"])
                        if task["kind"] == "module" and result.status == Status.DONE:
                            imports.append(task)
                        yield task, result
                        task = next(pending, None)
            except Moved:
                if lease.paired:
                    raise
            except Lost as lost:
                if not task or task["kind"] not in _MAY_BE_UNKNOWN:
                    raise
                for left in itertools.chain([task], pending):
                    yield left, Result(status=Status.UNKNOWN, reason=str(lost))
                if lease.cluster.turns.mine:  # this stack's work ends here, before any flag is set from half of it
                    raise
                return

    @contextlib.contextmanager
    def _started(self, job: Job[AnyTask], *, timed: bool) -> Iterator[Callable[[Task], Result]]:
        lease = self.lease
        with contextlib.ExitStack() as held:
            uuids = held.enter_context(lease.reserved(all_gpus=job.all_gpus, timed=timed)) if job.stack else []
            stack = job.stack and job.stack.model_dump() | {"gpu": uuids[0] if uuids else None, "gpus": uuids}
            number, agent = self.number(), lease.agent
            started = lease.call(
                "start",
                _BUILD_SECONDS if job.helpers else CALL_SECONDS,
                runtime=number,
                stack=stack,
                seconds=job.seconds,
                modules=list(job.modules),
                flags=base64.b64encode(job.flags).decode(),
                helpers=bool(job.helpers),
                all_gpus=job.all_gpus,
                torch=job.torch,
                variables={name: self._as_here(value) for name, value in job.variables.items()},
            )
            for skipped in started["skipped"]:
                self.report.skip(**skipped)

            def step(task: Task) -> Result:
                if agent != lease.agent:
                    raise Moved
                reply = lease.call("step", 2 * job.seconds + CALL_SECONDS, job=started["number"], task=task)
                return Result.model_validate(reply["result"])

            held.callback(lease.end, agent, started["number"])
            yield step

    def _as_here(self, value: str) -> str:
        """A path that an earlier node reported, such as that of torch's ptxas."""
        for place in reversed(self._places):
            for there, here in zip(place.folders, self._places[-1].folders, strict=False):
                if value.startswith(f"{there}/"):
                    return here + value.removeprefix(there)
        return value


@dataclass
class NodeCandidates(Candidates):
    """The cache that counts is the node's."""

    lease: NodeLease

    @contextlib.contextmanager
    def over(self, base: Runtime, specs: Sequence[Spec], min_ages: MinAges | None = None) -> Iterator[Runtime]:
        if not specs:
            yield base
            return
        assert isinstance(base, NodeRuntime)
        labels = [spec.label for spec in specs]
        label = " ".join(labels)
        wheels = shipping.wheels(specs, self.wheel_sources.folders(), base.environment.packages)
        size, most = sum(wheel.stat().st_size for wheel in wheels), self.lease.opening["budget"]
        if size > most:
            why = f"its wheels take {size / 1e9:.3g} GB, and limits.candidates_gb is {most / 1e9:g}"
            raise NotInstallable(f"{label} can't be installed: {why}", lasting=False)

        def make() -> Json:
            self.progress.say(f"Preparing a candidate with {label} on node {self.lease.node.name}")
            for wheel in wheels:
                self._send(wheel)
            return self.lease.call("over", _BUILD_SECONDS, base=base.number(), specs=labels, min_ages=min_ages)

        with base.derived(label, make) as runtime:
            marks = {runtime.environment.role(spec.package): spec.mark for spec in specs}
            runtime.rebuilt = {role: marks[role] for role in runtime.rebuilt}
            yield runtime

    @contextlib.contextmanager
    def mixed(self, base: Runtime, candidate: Runtime, taken: Collection[str]) -> Iterator[Runtime]:
        assert isinstance(base, NodeRuntime) and isinstance(candidate, NodeRuntime)

        def make() -> Json:
            return self.lease.call("mixed", base=base.number(), candidate=candidate.number(), taken=list(taken))

        with base.derived(" ".join(taken), make) as runtime:
            yield runtime

    def _send(self, wheel: Path) -> None:
        status = wheel.stat()
        with wheel.open("rb") as stream:
            for offset in range(0, max(status.st_size, 1), _CHUNK_BYTES):
                data = base64.b64encode(stream.read(_CHUNK_BYTES)).decode()
                self.lease.call("put_wheel", name=wheel.name, offset=offset, data=data, time=status.st_mtime_ns)
