"""The messages between the service and its worker, which runs in the stack's interpreter. Each is a line of JSON.

    service → worker    a Setup; Go, if it was started ahead; and then each Task when its turn has come
    worker → service    Ready, and then for each task any number of Blames and one Finished

A new kind of task is a class here, a member of `Task`, and a function in `worker/tasks.py`.
"""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict, TypeGuard, TypeVar

from kernelgate.status import Status

LAYERS = "layers"  # the choice of a model's flag whose "off" keeps the swapped layers on their own code

Versions = dict[str, str]  # by package or library
Hashes = dict[str, str]  # by file


class Setup(TypedDict):
    gpu: str | None  # a UUID
    torch: bool  # import it before the first task's clock starts
    modules: list[str]  # and these
    path: list[str]  # where else to look for modules
    helpers: list[str]  # folders of what probes need and the stack lacks
    expected: Versions  # a candidate's packages, which must be the ones that load
    base: str  # the interpreter that a candidate is compared with, or else this one
    ahead: bool  # with torch imported, wait for Go before anything reads the modules or the flags


class Go(TypedDict):
    go: Literal[True]


class FeatureSpec(TypedDict, total=False):
    """A feature as the watchlist defines it. `compile` is its section of that name, with a `toolchain`."""

    symbol: str | None
    needs_probe: bool
    compile: dict[str, Any] | None
    run: str | None
    packages: list[str]
    mentions: list[str]


class KnownCode(TypedDict):
    """What earlier runs learnt of an op's files."""

    files: list[str]
    digest: str
    written: list[str]  # its logs and caches, which are no part of its version


# Tasks


class _Task(TypedDict, total=False):
    group: str  # once a task fails, the rest of its group are dropped
    alone: bool  # it needs the GPU to itself


class EnvironmentTask(_Task):
    kind: Literal["environment"]


class StacksTask(_Task):
    kind: Literal["stacks"]


class LibrariesTask(_Task):
    kind: Literal["libraries"]
    description: Versions
    expected: Versions


class ModuleTask(_Task):
    kind: Literal["module"]
    module: str


class _FeaturesTask(_Task):
    features: dict[str, FeatureSpec]
    asked: list[str]  # names and patterns beyond the watchlist's


class CatalogueTask(_FeaturesTask):
    kind: Literal["catalogue"]
    earlier: dict[str, KnownCode]  # by op


class CompilableTask(_FeaturesTask):
    kind: Literal["compilable"]
    toolchains: list[str]
    archs: list[str]
    expected: Versions


class ProbeTask(_Task):
    kind: Literal["probe"]
    feature: str
    symbol: str | None
    needs_probe: bool
    compile: dict[str, Any] | None
    run: str | None


class CompileTask(_Task):
    kind: Literal["compile"]
    feature: str
    arch: str
    compile: dict[str, Any] | None
    expected: Versions


class _OpTask(_Task):
    op: str  # or one of the stack's benchmarks
    variant: str
    case: str
    hashes: NotRequired[Hashes]  # of the code that it is to run


class CheckTask(_OpTask):
    kind: Literal["check"]
    kinds: NotRequired[Sequence[str]]  # of stress case; by default all
    avoid: NotRequired[list[str]]  # the stress cases that the baseline doesn't survive
    reach: NotRequired[bool]  # check only the largest size that fits
    bucket: NotRequired[str | None]  # where a recorded call must fall
    seconds: NotRequired[float]  # a recorded call's time limit


class TimeTask(_OpTask):
    kind: Literal["time"]
    rival: str
    purpose: str
    public: bool  # call the op itself, which must choose the variant
    captured: NotRequired[bool]  # replay each side from a CUDA graph


class BenchmarkTask(_OpTask):
    kind: Literal["benchmark"]
    rival: str


class SampleTask(_OpTask):
    kind: Literal["sample"]
    seed: int


StepKind = Literal["training", "forward", "generate"]


class TrialFound(TypedDict):
    choice: str
    option: str
    kept: bool
    harmful: bool  # it failed, changed the outputs or was slower
    speedup: float | None
    reason: str


class Plan(TypedDict, total=False):
    """What `tune` asks of one run of a program. With no `model`, it is only watched, and its op calls are recorded."""

    as_run: bool  # nothing is measured: it runs to its end, as under `kernelgate run`
    model: str  # its flag
    kind: StepKind
    backward: bool  # the program's step has a backward pass
    at: int  # the step of that model and kind whose call is repeated
    search: dict[str, str]  # find the best choices, starting from these; without it, time those of the flags file
    margin: float  # by which an option must win
    tried: list[TrialFound]  # by a search that was cut short
    barred: list[TrialFound]  # what harms another kind of step of this model
    goes_on_with: bool  # whether the program's further steps get the flags
    steps: int  # that are timed
    seconds: float  # for which it may go on; it is then stopped between two steps


class WorkloadTask(_Task):
    kind: Literal["workload"]
    command: str  # for /bin/sh
    folder: str  # where it runs
    files: NotRequired[dict[str, str]]  # on a fleet's node, what that folder holds, in base64
    seconds: float
    metrics: dict[str, str]  # each one's pattern
    packages: list[str]  # those that make it a candidate, so that no other environment's may stand in
    built: bool  # kernelgate made this environment, so it may add to it
    plan: NotRequired[Plan]


SurveyTask = EnvironmentTask | StacksTask | LibrariesTask | ModuleTask | CatalogueTask | CompilableTask
OpTask = CheckTask | TimeTask | BenchmarkTask | SampleTask
Task = SurveyTask | ProbeTask | CompileTask | OpTask | WorkloadTask
AnyTask = TypeVar("AnyTask", bound=Task)


def runs_op(task: Task) -> TypeGuard[OpTask]:
    return "op" in task


# What the survey tasks find


class EnvironmentFound(TypedDict):
    version: str
    prefix: str
    folders: list[str]
    packages: Versions
    providers: dict[str, str]
    cuda: str | None
    conda: Versions


class StackFound(TypedDict):
    id: str
    description: dict[str, str]
    gpu: str | None
    gpus: list[str]


class LibrariesFound(TypedDict, total=False):
    loaded: Versions
    unloadable: dict[str, str]  # why, by library
    mismatches: list[str]
    other_ptxas: str | None  # torch's own


class _Subject(TypedDict):
    name: str
    version: str


class FeatureFound(_Subject):
    packages: dict[str, str | None]
    symbol: str | None
    run: str | None
    needs_probe: bool
    compile: dict[str, Any] | None


class VariantFound(TypedDict):
    name: str
    requires: Sequence[str]
    missing: list[str]
    from_package: str


class CaseFound(TypedDict):
    label: str
    timed: bool


class CodeFound(TypedDict):
    hashes: Hashes
    written: list[str]
    unverifiable: NotRequired[str]  # why its source can't be fingerprinted


class OpFound(_Subject, CodeFound):
    digest: str
    files: list[str]
    packages: dict[str, str | None]
    variants: list[VariantFound]
    cases: list[CaseFound]
    unchecked: dict[str, str]
    lacks_gpu: bool


class BenchmarkFound(_Subject):
    case: str
    variants: Sequence[str]
    gpus: int
    slow: bool


class CatalogueFound(TypedDict):
    features: list[FeatureFound]
    ops: list[OpFound]
    benchmarks: list[BenchmarkFound]
    problems: list[str]


class CompilableFound(_Subject):
    toolchain: str | None  # None if it has nothing to compile
    compile: dict[str, Any] | None


class ToolchainFound(TypedDict):
    release: str
    loaded: dict[str, Versions]  # by target, since Triton has a ptxas for some and another for the rest


class Findings(TypedDict, total=False):
    """Each survey task fills in the key of its own kind, and `compilable` also `toolchains`."""

    environment: EnvironmentFound
    stacks: list[StackFound]
    libraries: LibrariesFound
    catalogue: CatalogueFound
    compilable: list[CompilableFound]
    toolchains: dict[str, ToolchainFound]


# What a program finds under `tune`


class ModelFound(TypedDict):
    label: str
    device: str  # cuda or cpu
    swapped: dict[str, str]
    skipped: dict[str, str]
    ops: list[str]
    features: list[str]  # those that its choices need
    packages: dict[str, str | None]
    files: list[str]
    digest: str  # empty if its source can't be fingerprinted


class StepFound(TypedDict):
    model: str
    kind: StepKind
    arguments: str  # a digest of their shapes and options
    seconds: float  # of the call
    period: NotRequired[float]  # until the next step of this model and kind began
    backward: NotRequired[bool]
    later_seconds: NotRequired[float]  # of the steps of this model and kind that came after the last one listed


class ProgramFound(TypedDict, total=False):
    done: bool  # it waits to be stopped
    problem: str
    stdout: str  # its end, of a program that is only watched
    models: dict[str, ModelFound]  # by flag
    steps: list[StepFound]
    tried: list[TrialFound]
    trying: TrialFound | None  # what stands if the process dies now
    choices: dict[str, str]
    blocks: list[Any]  # of `trials.blocks`; B has kernelgate
    startup_seconds: float
    drift: float
    drift_limit: float
    calls: dict[str, tuple[int, int]]
    before_bytes: int
    bytes: int
    profile: dict[str, float]  # each op's share
    recorded: list[Any]  # entries of a record file
    mismatches: list[Any]  # and of a mismatch file


# Events


class Answer(TypedDict, total=False):
    """A task's result. The service reads it into `core.records.Result`, which says what each field means."""

    status: Status  # `done`, unless the task's function gives another
    reason: str
    details: dict[str, Any]  # stored as it is
    found: Findings
    bucket: str | None
    hashes: Hashes
    written: list[str]
    faulty: bool
    refused: bool
    foreseen: bool
    astray: bool
    avoid: str
    redirected: bool


class Ready(TypedDict):
    """The imports are done, and the first task's clock starts."""

    event: Literal["ready"]


class Blame(TypedDict):
    """While it is on, a crash or hang is the variant's or the probe's own."""

    event: Literal["blame"]
    on: bool
    note: NotRequired[str]  # follows the reason, if the process dies or hangs


class Finished(TypedDict):
    event: Literal["result"]
    answer: Answer
    last: bool  # the worker then exits


Event = Ready | Blame | Finished
