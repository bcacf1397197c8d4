"""Where jobs run. A host is this machine or a cluster, and hands the pipeline one machine for each of its stacks."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kernelgate.flags import candidate_overlay
from kernelgate.flags.stack import Stack
from kernelgate.protocol import FeatureSpec
from kernelgate.service.config.watchlist import Loaded
from kernelgate.service.core.records import StackInfo
from kernelgate.service.execution import libraries
from kernelgate.service.execution.gpus import Gpus
from kernelgate.service.execution.stacks.candidates import Candidates
from kernelgate.service.execution.stacks.runtime import Runtime
from kernelgate.service.run import Run
from kernelgate.service.upstream import specs

T = TypeVar("T")


class Host(ABC):
    def __init__(self, run: Run) -> None:
        self.run, self.workspace = run, run.workspace

    @abstractmethod
    def each(self, work: "Callable[[Machine], T]") -> list[T]:
        """Do the work once on this machine, or once for each stack of a cluster, where a failed one gives no result.

        The caller is within `run.recorded`, or has entered `run.held`.
        """

    @abstractmethod
    def stacks(self) -> list[StackInfo]:
        """This machine's GPUs' and last its CPU's; or a cluster's, the most common first. It imports no torch."""


class Machine(ABC):
    """One machine's interpreters and GPUs, for the length of a run."""

    def __init__(self, run: Run) -> None:
        self.run, self.workspace = run, run.workspace
        self._candidate: Runtime | None = None
        self._subject: Runtime | None = None  # see `about`
        self._merged: dict[Runtime, libraries.Merged] = {}

    @property
    @abstractmethod
    def installed(self) -> Runtime: ...

    @property
    @abstractmethod
    def candidates(self) -> Candidates: ...

    @property
    @abstractmethod
    def gpus(self) -> Gpus: ...

    @abstractmethod
    def other(self, python: str, label: str) -> contextlib.AbstractContextManager[Runtime]:
        """Another interpreter, as a candidate for the installed one."""

    @abstractmethod
    def probe_dependencies(self, runtime: Runtime) -> list[str]:
        """The folders of what probes need and the stack lacks."""

    def claim(self, *names: str) -> contextlib.AbstractContextManager[None]:
        """Around gathering evidence that another machine of this run may want at the same time."""
        return contextlib.nullcontext()

    def on_one_device(self, work: Callable[[], None], *, all_gpus: bool) -> None:
        """For jobs whose timings are compared. If a node's device is lost, the work is called again, on another."""
        work()

    @property
    def runtime(self) -> Runtime:
        """The one that the command is about: the installed one, or the candidate that `--with` names."""
        if not self.workspace.options.specs:
            return self.installed
        if self._candidate is None:
            wanted = specs.parse_all(self.workspace.options.specs)
            self._candidate = self.run.held.enter_context(self.candidates.over(self.installed, wanted))
        # Evidence on the installed stack is always gathered with the user's own variables.
        return self._candidate if self._candidate.changed else self.installed

    def confined(self, runtime: Runtime) -> contextlib.AbstractContextManager[Runtime]:
        """The same stack with a candidate's environment variables, for one side of a comparison."""
        return contextlib.nullcontext(runtime) if runtime.base else self.other(self.workspace.python.path, "")

    def stacks_of(self, runtime: Runtime) -> list[StackInfo]:
        """With the ids that their flags go under. A candidate that differs from its base never has the base's."""
        found = runtime.stacks()
        taken = [stack.id for stack in self.stacks_of(runtime.base)] if runtime.base else []
        return [self._told_apart(runtime, stack, taken) for stack in found]

    @contextlib.contextmanager
    def about(self, runtime: Runtime) -> Iterator[None]:
        """Around looking at a stack's features and ops, since each release of a library ships its own."""
        outer, self._subject = self._subject, runtime
        try:
            yield
        finally:
            self._subject = outer
            for merged, error in itertools.product(self._merged.values(), self.run.report.errors):
                merged.attribute(error)

    @property
    def loaded(self) -> Loaded:
        """The workspace's watchlist. Within `about`, it has the features and ops that the stack's libraries ship."""
        if (runtime := self._subject) is None:
            return self.workspace.loaded
        if runtime is self.installed and self._candidate:
            runtime = self._candidate
        if runtime not in self._merged:
            report = self.run.report
            self._merged[runtime] = libraries.merge(self.workspace.loaded, runtime.shipped)
            for distribution, message in self._merged[runtime].problems:
                if runtime in (self.installed, self._candidate):
                    report.error(message, distribution=distribution)
                elif all(error["message"] != message for error in report.errors):
                    report.skip(f"part of {runtime.label or 'the stack'}", message)
        return self._merged[runtime].loaded

    def features(self) -> dict[str, FeatureSpec]:
        return self.loaded.features()

    def _told_apart(self, runtime: Runtime, stack: StackInfo, taken: Sequence[str]) -> StackInfo:
        plain = Stack(stack.id, stack.description)
        beyond = candidate_overlay.packages_of(
            candidate_overlay.find(self.workspace.home, stack.id, lambda name: runtime.environment.packages.get(name))
        )
        unnamed = {name: new or "" for name, (_, new) in runtime.changed.items() if stack.description.get(name) != new}
        beyond |= {name: version for name, version in unnamed.items() if name in runtime.asked}
        if candidate_overlay.extend(plain, beyond).id in taken:
            beyond |= unnamed | {name: "" for name, (_, new) in runtime.changed.items() if new is None}
        return stack.model_copy(update=candidate_overlay.extend(plain, beyond)._asdict())
