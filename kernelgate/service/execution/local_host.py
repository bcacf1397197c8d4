"""This machine as a host: jobs run in child processes."""

import contextlib
from collections.abc import Callable
from functools import cached_property

from kernelgate.service.core.records import StackInfo
from kernelgate.service.execution import installed_cuda
from kernelgate.service.execution.gpus import Gpus
from kernelgate.service.execution.host import Host, Machine, T
from kernelgate.service.execution.stacks.candidates import Candidates
from kernelgate.service.execution.stacks.environment_cache import EnvironmentCache
from kernelgate.service.execution.stacks.probe_dependencies import ProbeDependencies
from kernelgate.service.execution.stacks.runtime import Runtime
from kernelgate.service.execution.stacks.wheel_sources import WheelSources
from kernelgate.service.run import Run
from kernelgate.service.workspace import Workspace


def environment_cache(workspace: Workspace) -> EnvironmentCache:
    return EnvironmentCache(workspace.home / "candidates", int(workspace.watchlist.limits.candidates_gb * 1e9))


def wheel_sources(workspace: Workspace) -> WheelSources:
    return WheelSources(workspace.loaded, workspace.options.find_links, workspace.options.offline)


class LocalHost(Machine, Host):
    """A host that is its own only machine."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._others: dict[tuple[str, str], Runtime] = {}  # kept, as it takes three processes to learn what one has

    def each(self, work: Callable[[Machine], T]) -> list[T]:
        with self.about(self.installed):
            return [work(self)]

    def stacks(self) -> list[StackInfo]:
        return self.stacks_of(self.runtime)

    @cached_property
    def installed(self) -> Runtime:
        return Runtime(self.workspace.python.path, self.workspace.scratch, pass_env=self.workspace.watchlist.pass_env)

    @cached_property
    def candidates(self) -> Candidates:
        installed_cuda.follow_here(self)
        return Candidates(environment_cache(self.workspace), wheel_sources(self.workspace), self.run.progress)

    @cached_property
    def gpus(self) -> Gpus:
        seconds = self.workspace.watchlist.limits.gpu_wait_seconds
        return Gpus(self.run.waiting, seconds if self.run.wait_for_gpu else None)

    def other(self, python: str, label: str) -> contextlib.AbstractContextManager[Runtime]:
        new = Runtime(python, self.workspace.scratch, self.installed, label)
        return contextlib.nullcontext(self._others.setdefault((python, label), new))

    def probe_dependencies(self, runtime: Runtime) -> list[str]:
        return self._dependencies.folders(runtime)

    @cached_property
    def _dependencies(self) -> ProbeDependencies:
        return ProbeDependencies(self.candidates.cache, self.candidates.wheel_sources, self.run.report, self.run.held)
