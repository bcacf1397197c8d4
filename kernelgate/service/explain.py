"""Reading back: which flags are set, and why."""

import contextlib
import shlex
from collections.abc import Sequence

from sqlalchemy import select

from kernelgate.flags import overrides
from kernelgate.flags.overrides import BASELINE
from kernelgate.service import survey
from kernelgate.service.decide import decide
from kernelgate.service.errors import BadInput, suggest
from kernelgate.service.records import Catalogue, FeatureInfo, OpInfo, StackInfo
from kernelgate.service.report import Entry
from kernelgate.service.session import Session
from kernelgate.service.stacks.runtime import Runtime
from kernelgate.service.store.schema import CheckRow, StackRow, TimingRow
from kernelgate.service.target import Target, flip_entry
from kernelgate.status import FAILURES, Status


def flags(session: Session, op_names: Sequence[str] = ()) -> list[Entry]:
    """Every known stack's flags, newest stack first; with --python, only that interpreter's."""
    found: list[Entry] = []
    targets = known_stacks(session, here=session.options.python is not None or bool(session.options.specs))
    for name in op_names:
        _require_known(name, targets)
    for target in targets:
        # Another stack may be the one that has the op.
        mine = [name for name in op_names if overrides.matching(name, (op.name for op in target.catalogue.ops))]
        wanted = {op.name for op in target.ops(mine)} if mine else set()
        values = {flag.name: flag.value for flag in target.flags.all() if not op_names or flag.name in wanted}
        row = session.db.get_one(StackRow, target.stack.id)
        found.append({"stack": row.id, "description": row.description, "candidate": row.candidate, "flags": values})
    return found


def explain(session: Session, name: str) -> list[Entry]:
    """Why a flag is as it is, on each of this interpreter's stacks."""
    targets = known_stacks(session, here=True)
    if not targets:
        raise BadInput(f"nothing is known about the stack of {session.python.path} yet; run `kernelgate check`")
    _require_known(name, targets)
    found = []
    for target in targets:
        if feature := next((feature for feature in target.catalogue.features if feature.name == name), None):
            found.append(_common(target, name) | _feature(target, feature))
        elif overrides.matching(name, (op.name for op in target.catalogue.ops)):
            [op] = target.ops([name])
            found.append(_common(target, op.name) | _op(target, op))
    return found


def known_stacks(session: Session, *, here: bool) -> list[Target]:
    """For reading only. Installed stacks come before candidates, and the latest first."""
    query = select(StackRow).order_by(StackRow.candidate.is_not(None), StackRow.last_seen.desc())
    if here:
        with session.exclusive("run") if session.options.specs else contextlib.nullcontext(), session.held:
            query = query.where(StackRow.id.in_([stack.id for stack in survey.stacks(session, session.runtime)]))
    nowhere = Runtime("", session.scratch)
    return [
        Target(
            session,
            StackInfo(id=row.id, description=row.description),
            nowhere,
            session.report,
            Catalogue.model_validate(row.catalogue),
        )
        for row in session.db.scalars(query)
    ]


def _require_known(name: str, targets: Sequence[Target]) -> None:
    ops = [op.name for target in targets for op in target.catalogue.ops]
    known = [*ops, *map(overrides.short_name, ops), *(f.name for target in targets for f in target.catalogue.features)]
    if name not in known:
        raise BadInput(f"no flag is named {name!r}; {suggest(name, known)}")


def _common(target: Target, name: str) -> Entry:
    return {
        "flag": name,
        "stack": target.stack.id,
        "description": target.stack.description,
        "history": [flip_entry(flip) | {"at": flip.at.isoformat()} for flip in target.flags.history(name)],
    }


def _feature(target: Target, feature: FeatureInfo) -> Entry:
    value = any(flag.value for flag in target.flags.all() if flag.name == feature.name)
    found: Entry = {"kind": "feature", "value": value, "reproduce": _command(target.session, "probe", feature.name)}
    if (row := target.evidence.probe(feature)) is None:
        return found | {"status": Status.UNKNOWN, "reason": "it hasn't been probed", "details": {}, "output": ""}
    return found | {"status": row.status, "reason": row.reason, "details": row.details, "output": row.output}


def _op(target: Target, op: OpInfo) -> Entry:
    choices, evidence = target.flags.choices(op), target.evidence.of(op, target.required_by([op]))
    decision = decide(op, evidence, choices)
    checks, timings = target.evidence.rows(CheckRow, op), target.evidence.rows(TimingRow, op)
    rows: list[CheckRow | TimingRow] = [*checks, *timings]
    unchecked = {variant for variant, _ in decision.checks_wanted}
    variants = []
    for variant in op.variants:
        status, reason = Status.RIGHT, "on every case that it accepts"
        if variant.name in decision.failed:
            status = next(Status(r.status) for r in rows if r.variant == variant.name and r.status in FAILURES)
            reason = decision.off[variant.name].removeprefix(f"{status} ")
        elif variant.name in decision.off or variant.name in unchecked:
            status, reason = Status.UNKNOWN, decision.off.get(variant.name, "some cases haven't been checked")
        variants.append({"variant": variant.name, "status": status, "reason": reason, "requires": variant.requires})
    return {
        "kind": "op",
        "value": choices,
        "variants": variants,
        "buckets": [
            {"bucket": bucket, "choice": choices.get(bucket, BASELINE), "reasons": reasons}
            for bucket, reasons in decision.reasons.items()
        ],
        "checks": [_row(row, "variant", "case", "bucket") for row in checks],
        "timings": [_row(row, "purpose", "variant", "rival", "case") | (row.pairing or {}) for row in timings],
        "reproduce": _command(target.session, "check", "--op", op.name, "--again", "--offline"),
    }


def _row(row: CheckRow | TimingRow, *names: str) -> Entry:
    return {name: getattr(row, name) for name in (*names, "status", "reason", "details", "output")} | {
        "at": row.at.isoformat()
    }


def _command(session: Session, *words: str) -> str:
    watchlist = [] if session.loaded.bundled else ["--watchlist", str(session.loaded.path)]
    candidate = [word for spec in session.options.specs for word in ("--with", spec)]
    return shlex.join(["kernelgate", *words, "--python", session.python.path, *candidate, *watchlist])
