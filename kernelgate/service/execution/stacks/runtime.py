"""An interpreter that jobs run in, and the packages that it has."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from kernelgate.flags.libraries import CUDA_WHEELS
from kernelgate.protocol import AnyTask, EnvironmentTask, Findings, StacksTask
from kernelgate.service.config.variables import for_stack
from kernelgate.service.core.errors import NotLoaded, Unfinished
from kernelgate.service.core.records import Result, StackInfo
from kernelgate.service.execution.executors import Answers, Job
from kernelgate.service.execution.executors.local import LocalExecutor
from kernelgate.service.execution.stacks.shipped import Shipped, find_shipped
from kernelgate.status import Status

SURVEY_SECONDS = 180  # imports aren't held to a tight limit that is meant for kernels


class Environment(BaseModel):
    version: str  # Python's, as far as wheels care
    prefix: str
    folders: list[str]  # its site-packages, in the order that they are searched
    packages: dict[str, str]
    providers: dict[str, str]  # the distributions behind `import torch` and `import triton`
    cuda: str | None = None  # its release, as 12.8
    conda: dict[str, str] = {}  # the packages of its conda environment, with their builds
    shipped: list[Shipped] = []  # from a fleet's node, which isn't asked for them apart

    def version_of(self, package: str) -> str | None:
        return self.packages.get(self.providers.get(package, package))

    def role(self, package: str) -> str:
        """`triton` for `pytorch-triton`, and any other package's own name."""
        return next((module for module, name in self.providers.items() if name == package), package)

    def by_role(self) -> dict[str, str]:
        """Without a `triton` that `pytorch-triton` has overwritten."""
        in_use = (name for name in self.packages if self.providers.get(name, name) == name)
        return {self.role(name): self.packages[name] for name in in_use}


def is_core(package: str) -> bool:
    """Whether it is one of those that a GPU stack's id is made of."""
    return package in ("torch", "triton") or bool(CUDA_WHEELS.fullmatch(package))


@dataclass(eq=False)
class Runtime:
    python: str
    scratch: Path
    base: "Runtime | None" = None  # what it is a candidate for
    label: str = ""
    asked: list[str] = field(default_factory=list)  # the packages that were named, as against those that they brought
    rebuilt: dict[str, str] = field(default_factory=dict)  # marks for wheels that have the version of the installed one
    pass_env: Sequence[str] = ()  # the watchlist's

    def __post_init__(self) -> None:
        if self.base:
            self.pass_env = self.base.pass_env

    @cached_property
    def environment(self) -> Environment:
        executor = LocalExecutor(self.python, self.scratch, {} if self.base else None, self.pass_env)
        [(_, result)] = executor.run(Job([EnvironmentTask(kind="environment")], None, SURVEY_SECONDS))
        return Environment(**findings(result, f"the packages of {self.python}")["environment"])

    @cached_property
    def shipped(self) -> list[Shipped]:
        """The watchlists that its distributions ship."""
        try:
            return find_shipped(self.python, for_stack(self.pass_env, candidate=self.base is not None))
        except Unfinished as error:
            # If Python doesn't start at all, asking for its packages says why.
            raise Unfinished(f"the entry points in {self.environment.prefix} can't be listed: {error}") from None

    @cached_property
    def changed(self) -> dict[str, tuple[str | None, str | None]]:
        """Each package's version in the base and here, where they differ: those named first, and then the core."""
        if self.base is None:
            return {}
        old, new = self.base.environment.by_role(), self.environment.by_role()
        new |= {name: f"{new[name]}@{mark}" for name, mark in self.rebuilt.items()}
        names = sorted(old | new, key=lambda name: (name not in self.asked, not is_core(name), name))
        return {name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)}

    @cached_property
    def expected(self) -> dict[str, str]:
        """What must be seen to load."""
        watched = (name for name, (_, new) in self.changed.items() if new and (name in self.asked or is_core(name)))
        names = [self.environment.providers.get(name, name) for name in watched]
        return {name: self.environment.packages[name] for name in names}

    def stacks(self, devices: str | None = None) -> list[StackInfo]:
        """Those of the visible GPUs, or of `devices` as CUDA_VISIBLE_DEVICES lists them; and last the CPU's."""
        return self._visible_stacks if devices is None else self._stacks({"CUDA_VISIBLE_DEVICES": devices})

    @cached_property
    def _visible_stacks(self) -> list[StackInfo]:
        return self._stacks({})

    def _stacks(self, variables: dict[str, str]) -> list[StackInfo]:
        [(_, result)] = self.run(Job([StacksTask(kind="stacks")], None, SURVEY_SECONDS, variables=variables))
        return [StackInfo(**stack) for stack in findings(result, "the stack")["stacks"]]

    def run(self, job: Job[AnyTask]) -> Answers[AnyTask]:
        with contextlib.closing(self._executor.run(job)) as answers:
            for task, result in answers:
                if result.refused:
                    raise NotLoaded(self.label, result.reason)
                yield task, result

    def starting_ahead(self) -> contextlib.AbstractContextManager[None]:
        return self._executor.starting_ahead()

    @cached_property
    def _executor(self) -> LocalExecutor:
        expected, base = (self.expected, self.base.python) if self.base else (None, "")
        return LocalExecutor(self.python, self.scratch, expected, self.pass_env, base)


def findings(result: Result, what: str) -> Findings:
    if result.status != Status.DONE:
        raise Unfinished(f"{what} couldn't be looked at: {result.reason}\n{result.output[-2000:]}".strip())
    return result.found
