"""How an op stands on a stack: its evidence, the decision on it, and what the checks say of each variant."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field
from sqlalchemy import orm

from kernelgate.service.core import pairing
from kernelgate.service.core.contests import Decision
from kernelgate.service.core.decide import decide, rejection
from kernelgate.service.core.errors import NotFound
from kernelgate.service.core.records import LIVE_CASE, Catalogue, Evidence, OpInfo
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline import pins, recorded_cases, size_limits
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import CheckRow, TimingRow
from kernelgate.status import FAILURES, Status


class Variant(BaseModel):
    variant: str
    status: Status
    reason: str
    requires: list[str]
    kind: str | None = Field(description="The kind of stress case that it failed, if it failed one.")
    reproduce: str | None = Field(description="A command that shows its failure again.")
    limits: dict[str, int] = Field(description="By bucket, the most elements of a tensor that it was checked with.")
    first_order: bool = Field(description="If so, asking for a second derivative through it raises.")


class Variants(BaseModel):
    stack: str
    flag: str
    unchecked: dict[str, str] = Field(description="The kinds of stress case that the op's author waived, and why.")
    variants: list[Variant]


@dataclass
class State:
    op: OpInfo
    evidence: Evidence
    decision: Decision
    by_evidence: dict[str, str]  # each bucket's variant, as the last check of this version set it
    choices: dict[str, str]  # the same with pins, so what runs
    recorded: list[Entry]


def states(db: orm.Session, stack_id: str, catalogue: Catalogue, ops: Sequence[OpInfo]) -> list[State]:
    flags, found = FlagStore(db, stack_id), []
    in_force = {(flag.name, flag.version): flag.value for flag in flags.in_force() if isinstance(flag.value, dict)}
    for op in ops:
        required = {name for variant in op.variants for name in variant.requires}
        evidence = EvidenceStore(db, stack_id).of(op, [one for one in catalogue.features if one.name in required])
        recorded = recorded_cases.described(db, stack_id, op, evidence) if evidence.recorded else []
        by_evidence, choices = flags.choices(op), in_force.get((op.name, op.version), {})
        found.append(State(op, evidence, decide(op, evidence, by_evidence), by_evidence, choices, recorded))
    return found


def state(db: orm.Session, stack_id: str, name: str) -> State:
    """By its full or short name."""
    if not isinstance(op := pins.subject(db, stack_id, name), OpInfo):
        raise NotFound(f"{name} is a feature, not an op")
    return states(db, stack_id, FlagStore(db, stack_id).catalogue(), [op])[0]


def results(db: orm.Session, stack_id: str, op: OpInfo) -> tuple[list[Entry], list[Entry]]:
    """Its checks and its timings that still count, in full, oldest first."""

    def entry(row: CheckRow | TimingRow, *names: str) -> Entry:
        found = {name: getattr(row, name) for name in (*names, "status", "reason", "details", "output")}
        return found | {"at": row.at.isoformat()}

    store = EvidenceStore(db, stack_id)
    return [entry(row, "variant", "case", "bucket") for row in store.rows(CheckRow, op)], [
        entry(row, "purpose", "variant", "rival", "case") | (vars(pairing.stored(row.pairing)) if row.pairing else {})
        for row in store.rows(TimingRow, op)
    ]


def command_line(*words: str) -> str:
    return shlex.join(["kernelgate", *words])


def variants(one: State, command: Callable[..., str] = command_line) -> list[Variant]:
    """`command` makes a command line of a command's words."""
    op, evidence, decision = one.op, one.evidence, one.decision
    outcomes = [(check.variant, check.case, check.status, check.reason) for check in evidence.checks]
    outcomes += [(timing.of.variant, timing.of.case, timing.status, timing.reason) for timing in evidence.timings]
    failures = {variant: rest for variant, *rest in reversed(outcomes) if rest[1] in FAILURES}
    unchecked, limits = {variant for variant, _ in decision.checks_wanted}, size_limits.limits(evidence, decision.off)
    found = []
    for name, requires in ((variant.name, variant.requires) for variant in op.variants):
        checks = [check for check in evidence.checks if check.variant == name]
        status, reason, kind, reproduce = Status.RIGHT, "on every case that it accepts", None, None
        if name in failures:
            case, failure, why = failures[name]
            status, reason = Status(failure), f"on {case}: {why}"
            kind, words = rejection(op.name, name, case, why)
            reproduce = None if case == LIVE_CASE else command(*words)  # its values were never kept
        elif name in decision.off or name in unchecked:
            status, reason = Status.UNKNOWN, decision.off.get(name, "some cases haven't been checked")
        elif larger := next((check.reach.failure for check in checks if check.reach.failure), None):
            reason += f", up to its limits; beyond them, {larger}"
        found.append(
            Variant(
                variant=name,
                status=status,
                reason=reason,
                requires=requires,
                kind=kind,
                reproduce=reproduce,
                limits={bucket: most[name] for bucket, most in limits.items() if name in most},
                first_order=any(check.first_order for check in checks),
            )
        )
    return found
