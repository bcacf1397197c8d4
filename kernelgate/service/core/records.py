"""What the child process reports, and the evidence that decisions are made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, GetPydanticSchema

from kernelgate.protocol import Findings, Hashes
from kernelgate.status import Status

Details = Mapping[str, Any]

LIVE_CASE = "a program's own call"  # the case of a check that stands for a mismatch under KERNELGATE_VERIFY


class Result(BaseModel):
    """One task's answer (`protocol.Answer`), and the worker's output if it failed."""

    status: Status
    reason: str = ""
    details: dict[str, Any] = {}
    bucket: str | None = None
    output: str = ""
    # pydantic can't validate a standard TypedDict on Python 3.11.
    found: Annotated[Findings, GetPydanticSchema(lambda _, handler: handler(Any))] = {}
    hashes: Hashes | None = None  # of the op's files that ran
    written: list[str] = []  # the op's files that it wrote
    faulty: bool = False  # unknown because of a mistake in the op's definition, which trying again won't mend
    refused: bool = False  # unknown because something else was loaded in a candidate's place
    foreseen: bool = False  # unknown for a reason that the task itself gave, such as a missing package
    astray: bool = False  # declined because a recorded call, once rebuilt, fell in another bucket
    avoid: str = ""  # unknown because the baseline didn't survive this stress case, so ask again without it
    redirected: bool = False  # torch has pointed Triton at its own ptxas, for the rest of that process's life


class StackInfo(BaseModel):
    id: str
    description: dict[str, str]
    gpu: str | None = None  # the UUID of one GPU that has this stack
    gpus: list[str] = []  # and of all that have


class Subject(BaseModel):
    name: str
    version: str  # of its source and the packages that it names; evidence belongs to one version


class FeatureInfo(Subject):
    packages: dict[str, str | None]
    symbol: str | None
    run: str | None
    needs_probe: bool = False
    compile: dict[str, Any] | None = None


class VariantInfo(BaseModel):
    name: str
    requires: list[str] = []
    missing: list[str] = []
    from_package: str = ""  # as name==version; it is no part of the op's version


class CaseInfo(BaseModel):
    label: str
    timed: bool = True


class OpInfo(Subject):
    digest: str
    files: list[str]
    packages: dict[str, str | None]
    variants: list[VariantInfo]
    cases: list[CaseInfo]
    lacks_gpu: bool = False  # it needs one, and this stack has none
    unchecked: dict[str, str] = {}  # the kinds of stress case that its author has waived, and why
    unverifiable: str | None = None  # why its source can't be fingerprinted, if it can't

    def from_packages(self) -> dict[str, str]:
        """By variant."""
        return {variant.name: variant.from_package for variant in self.variants if variant.from_package}


class BenchmarkInfo(Subject):
    """A benchmark of the stack itself."""

    case: str
    variants: list[str]
    gpus: int
    slow: bool


class Catalogue(BaseModel):
    features: list[FeatureInfo] = []
    ops: list[OpInfo] = []
    benchmarks: list[BenchmarkInfo] = []
    problems: list[str] = []
    installed: dict[str, str] = {}  # its environment's packages at the last look; only the stored one has them


class Purpose(StrEnum):
    TRIAL = "trial"
    RERUN = "rerun"  # through the public function, with the new flags
    BENCH = "bench"
    GRAPH_TRIAL = "graph_trial"  # these two replay each side from a CUDA graph
    GRAPH_RERUN = "graph_rerun"


TRIALS, RERUNS = (Purpose.TRIAL, Purpose.GRAPH_TRIAL), (Purpose.RERUN, Purpose.GRAPH_RERUN)
IN_GRAPH = (Purpose.GRAPH_TRIAL, Purpose.GRAPH_RERUN)


@dataclass(frozen=True)
class Comparison:
    purpose: Purpose
    variant: str
    rival: str
    case: str


@dataclass(frozen=True)
class Pairing:
    """One process's paired timing. A speedup is the rival's time over the variant's."""

    microseconds: float
    rival_microseconds: float
    speedup: float
    low: float
    high: float
    eager_speedup: float


@dataclass(frozen=True)
class Reach:
    """How far up its bucket a check got."""

    elements: int = 0  # in the call's largest tensor
    complete: bool = True  # to the top, so that the flag needs no limit
    more: bool = False  # a check with the GPU to itself may get further
    past_overflow: bool = False  # past 2³¹ elements
    for_all_buckets: bool = False  # it is the variant's one check at the largest size that the device can take
    failure: str = ""  # what went wrong above `elements`


@dataclass(frozen=True)
class Check:
    variant: str
    case: str
    status: Status
    bucket: str | None = None
    reason: str = ""
    torch_compile: bool = False  # the variant called it
    reach: Reach = Reach()
    first_order: bool = False  # a second derivative through it would be wrong, and wouldn't raise
    trains: bool = False  # the case needs gradients
    on_gpu: bool = False
    calls: tuple[str, ...] = ()  # the other ops that it or the baseline called
    unidentified: bool = False  # declined because no bucket can identify an argument
    autocast: Mapping[str, list[str]] | None = (
        None  # if it looked: by autocast's dtype, the casts that lead to its bucket
    )

    @classmethod
    def of(cls, variant: str, case: str, status: str, bucket: str | None, reason: str, details: Details) -> "Check":
        names = ("torch_compile", "first_order", "trains", "on_gpu", "unidentified")
        marks = {name: bool(details.get(name)) for name in names}
        reach, calls = Reach(**details.get("sizes", {})), tuple(details.get("calls", ()))
        return cls(
            variant,
            case,
            Status(status),
            bucket,
            reason,
            reach=reach,
            calls=calls,
            autocast=details.get("autocast"),
            **marks,
        )


@dataclass(frozen=True)
class Timing:
    """In a CUDA graph, `unsupported` says that the variant can't be captured, and `declined` that its rival can't."""

    of: Comparison
    status: Status
    pairing: Pairing | None = None
    reason: str = ""


@dataclass(frozen=True)
class Evidence:
    """All that is known of one version of one op, on one stack."""

    features_on: frozenset[str]
    checks: tuple[Check, ...] = ()
    timings: tuple[Timing, ...] = ()
    recorded: tuple[str, ...] = ()  # the cases that were made from programs' calls, besides the op's own
