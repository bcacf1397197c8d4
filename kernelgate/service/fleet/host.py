"""A Ray cluster as a host. Each of its stacks is worked on in a thread of its own, on a node that has it."""

import base64
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernelgate.protocol import FeatureSpec
from kernelgate.service.core import markup
from kernelgate.service.core.errors import KernelgateError
from kernelgate.service.core.records import StackInfo
from kernelgate.service.core.report import Progress
from kernelgate.service.execution.gpus import Gpus
from kernelgate.service.execution.host import Host, Machine, T
from kernelgate.service.execution.local_host import environment_cache, wheel_sources
from kernelgate.service.execution.stacks.runtime import Runtime
from kernelgate.service.fleet import discovery, link, node_environments, shipping
from kernelgate.service.fleet.node_lease import NodeLease
from kernelgate.service.fleet.plan import Assignment, Node
from kernelgate.service.fleet.remote import NodeCandidates, NodeRuntime
from kernelgate.service.run import Run
from kernelgate.service.store import nodes

_MOST_AT_ONCE = 64


class RayHost(Host):
    _fleet: "_Fleet | None" = None  # connected until `run.held` ends

    def each(self, work: Callable[[Machine], T]) -> list[T]:
        if self._fleet is None:
            cluster = link.connect(self.workspace.watchlist.executor.address or "")
            self.run.held.callback(setattr, self, "_fleet", None)
            self.run.held.callback(cluster.close)
            self._fleet = _Fleet(self.run, cluster)
        return self._fleet.each(work)

    def stacks(self) -> list[StackInfo]:
        if not self.workspace.options.specs:
            return discovery.stacks(self.run)
        return [stack for found in self.each(lambda machine: machine.stacks_of(machine.runtime)) for stack in found]


class NodeMachine(Machine):
    """Whichever node the lease is on, with the leased stack as its only one."""

    def __init__(self, run: Run, lease: NodeLease, sources: shipping.Sources) -> None:
        super().__init__(run)
        self.lease, self._sources = lease, sources

    @cached_property
    def installed(self) -> NodeRuntime:
        return NodeRuntime.installed(self.lease, self.run.report, self.workspace.scratch)

    @cached_property
    def candidates(self) -> NodeCandidates:
        cache, wheels = environment_cache(self.workspace), wheel_sources(self.workspace)
        return NodeCandidates(cache, wheels, self.run.progress, self.lease)

    @cached_property
    def gpus(self) -> Gpus:
        return _NodeGpus(self.run, self.lease)

    def other(self, python: str, label: str) -> contextlib.AbstractContextManager[Runtime]:
        return self.installed.derived(label, lambda: self.lease.call("other", python=python, label=label))

    def probe_dependencies(self, runtime: Runtime) -> list[str]:
        return ["the node's own"]

    def claim(self, *names: str) -> contextlib.AbstractContextManager[None]:
        return self.lease.cluster.turns.claim(names)

    def on_one_device(self, work: Callable[[], None], *, all_gpus: bool) -> None:
        self.lease.pair(work, all_gpus=all_gpus)

    def features(self) -> dict[str, FeatureSpec]:
        found = super().features()
        own = (found[name] for name in self.workspace.watchlist.features)  # a library's files are on the node already
        for source in (spec["compile"] for spec in own if spec["compile"]):
            source["file"] = self._sources.name(Path(source["file"]))
        return found


class _NodeGpus(Gpus):
    """Which GPU a job gets is known only once Ray has given it, so the lease takes the locks."""

    def __init__(self, run: Run, lease: NodeLease) -> None:
        super().__init__(run.waiting, lease.patience if run.wait_for_gpu else None)
        self._lease = lease

    @contextlib.contextmanager
    def hold(self, uuids: Collection[str]) -> Iterator[None]:
        yield

    def await_idle(self, uuid: str, *, seen_busy: bool) -> None:
        if seen_busy:
            self._lease.shun("work that Ray doesn't know of")


@dataclass
class _OneOfMany(Progress):
    """The bar counts stacks, and each one's stages are lines."""

    shown: Progress
    name: str

    def begin(self, stage: str, steps: int) -> None:
        self.say(f"{stage} ({steps})")

    def say(self, message: str) -> None:
        self.shown.say(f"{self.name}: {message}")


class _Fleet:
    def __init__(self, run: Run, cluster: link.Cluster) -> None:
        self._run, self._cluster = run, cluster
        self._sources = shipping.Sources(run.workspace.loaded, run.workspace.home)
        self._opening = {
            "python": run.workspace.python.path,
            "files": {name: base64.b64encode(content).decode() for name, content in self._sources.files.items()},
            "budget": int(run.workspace.watchlist.limits.candidates_gb * 1e9),
            "offline": run.workspace.options.offline,
            "indexes": node_environments.indexes_of(run.workspace.watchlist),
            "pass_env": run.workspace.watchlist.pass_env,
        }
        assignments = discovery.discover(run, cluster)
        cluster.call("keep_spares", nodes=[assignment.nodes[0].id for assignment in assignments])
        self.machines = [self._machine(assignment, alone=len(assignments) == 1) for assignment in assignments]

    def each(self, work: Callable[[Machine], T]) -> list[T]:
        """On every stack at once. One that fails is an error in the report; if all do, the first failure is raised."""
        run = self._run
        if len(self.machines) > 1:
            run.progress.begin(f"Working on {len(self.machines)} stacks", len(self.machines))
        with futures.ThreadPoolExecutor(_MOST_AT_ONCE, "machine") as pool:
            try:
                outcomes = [pool.submit(self._carry_out, machine, work) for machine in self.machines]
                while futures.wait(outcomes, timeout=1).not_done:
                    pass
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self._cluster.close()  # which interrupts every machine
                raise
        failures = {
            machine.lease.assignment.stack.id: error
            for machine, outcome in zip(self.machines, outcomes, strict=True)
            if (error := outcome.exception())
        }
        for error in failures.values():
            if not isinstance(error, KernelgateError):
                raise error
        if len(failures) == len(self.machines):
            raise next(iter(failures.values()))
        for stack, error in failures.items():
            run.report.error(f"on stack {stack}: {error}", stack=stack)
        return [outcome.result() for outcome in outcomes if not outcome.exception()]

    def _carry_out(self, machine: NodeMachine, work: Callable[[Machine], T]) -> T:
        with self._cluster.turns.taking():
            try:
                with machine.about(machine.installed):
                    return work(machine)
            except BaseException:
                machine.workspace.db.rollback()
                machine.lease.leave()
                raise
            finally:
                if len(self.machines) > 1:
                    self._run.progress.advance()

    def _machine(self, assignment: Assignment, *, alone: bool) -> NodeMachine:
        run, stack = self._run, assignment.stack
        progress = run.progress if alone else _OneOfMany(run.progress, stack.id)
        run.progress.say(f"Stack {stack.id} is on {_names([*assignment.nodes, *assignment.others])}")
        if assignment.others:
            run.progress.say(f"Its jobs don't run on {_names(assignment.others)}, whose packages or size differ")
        patience = run.workspace.watchlist.limits.gpu_wait_seconds
        lease = NodeLease(self._cluster, assignment, self._opening, progress, patience, self._lost)
        return NodeMachine(replace(run, progress=progress), lease, self._sources)

    def _lost(self, node: Node) -> None:
        nodes.note_lost(self._run.workspace.db, self._cluster.address, node.name)


def _names(chosen: Sequence[Node]) -> str:
    return markup.some((node.name for node in chosen), 3)
