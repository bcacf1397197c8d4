"""Which flags are set, and why, as the command line gives it."""

import contextlib
import functools
import shlex
from collections.abc import Sequence

from kernelgate.flags import overrides
from kernelgate.flags.file import FlagValue
from kernelgate.service.core.errors import BadInput, suggest
from kernelgate.service.core.records import Catalogue, FeatureInfo
from kernelgate.service.core.report import Entry
from kernelgate.service.execution.host import Host
from kernelgate.service.pipeline import pin_entries, pins
from kernelgate.service.pipeline.checking import command
from kernelgate.service.reports.queries import flags as flag_queries
from kernelgate.service.reports.queries import ops, stacks
from kernelgate.service.reports.queries.stacks import Stack
from kernelgate.service.store import pinning, tunings
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import FlipRow
from kernelgate.service.store.stacks import require as require_stack
from kernelgate.service.workspace import Workspace
from kernelgate.status import Status


def flags(host: Host, op_names: Sequence[str] = ()) -> list[Entry]:
    """Every known stack's flags, newest stack first; with --python, only that interpreter's."""
    workspace = host.workspace
    here = workspace.options.python is not None or bool(workspace.options.specs)
    known = _here(host) if here else stacks.every(workspace.db)
    catalogues = _catalogues(workspace, known, op_names)
    found = []
    for stack in known:
        # Another stack may be the one that has the op.
        wanted = {_op_named(catalogues[stack.id], name) for name in op_names}
        states = [
            one for one in flag_queries.states(workspace.db, stack.id).values() if not wanted or one.name in wanted
        ]
        found.append(
            {"stack": stack.id, "description": stack.description, "candidate": stack.candidate}
            | {"flags": {one.name: one.value for one in states}, "pins": [pin for one in states for pin in _pins(one)]}
        )
    return found


def explain(host: Host, name: str) -> list[Entry]:
    """Why a flag is as it is, on each of this interpreter's stacks."""
    workspace, own = host.workspace, own_stacks(host)
    catalogues = _catalogues(workspace, own, [name])
    return [found for stack in own if (found := on_stack(workspace, stack, catalogues[stack.id], name))]


def on_stack(workspace: Workspace, stack: Stack, catalogue: Catalogue, name: str) -> Entry | None:
    """None if the stack has no such flag."""
    feature = next((feature for feature in catalogue.features if feature.name == name), None)
    if (full_name := name if feature else _op_named(catalogue, name)) is None:
        return None
    state = flag_queries.state(workspace.db, stack.id, full_name, is_feature=feature is not None)
    flips = [_flip(flip) for flip in flag_queries.history(workspace.db, stack=stack.id, flag=full_name)]
    found = {"flag": full_name, "stack": stack.id, "description": stack.description, "history": flips}
    about = _feature(workspace, state, feature) if feature else _model(workspace, state) or _op(workspace, state)
    return found | {"pins": _pins(state)} | about


def history(workspace: Workspace, stack_id: str, name: str | None, bucket: str | None) -> list[Entry]:
    """Of one flag or of all, oldest first."""
    require_stack(workspace.db, stack_id)
    full_name = None if name is None else pins.subject(workspace.db, stack_id, name).name
    flips = flag_queries.history(workspace.db, stack=stack_id, flag=full_name)
    if bucket is not None and bucket not in (known := {flip.bucket for flip in flips if flip.bucket}):
        raise BadInput(f"no flip was in a bucket {bucket!r}; {suggest(bucket, known)}")
    return [_flip(flip) for flip in flips if bucket in (None, flip.bucket)]


def changed(workspace: Workspace, flips: Sequence[FlipRow]) -> Entry:
    """What a pin, unpin or rollback did, and how it left the flag."""
    state = flag_queries.after(workspace.db, flips)
    found = {"stack": state.stack_id, "flag": state.name, "value": state.value, "pins": _pins(state)}
    return found | {"flips": [_flip(flag_queries.Flip.model_validate(row)) for row in flips]}


def own_stacks(host: Host) -> list[Stack]:
    if not (found := _here(host)):
        raise BadInput(f"nothing is known about the stack of {host.workspace.python.path} yet; run `kernelgate check`")
    return found


def _here(host: Host) -> list[Stack]:
    """Those of this interpreter's stacks that are in the store."""
    with host.run.exclusive("run") if host.workspace.options.specs else contextlib.nullcontext(), host.run.held:
        ids = {stack.id for stack in host.stacks()}
    return [stack for stack in stacks.every(host.workspace.db) if stack.id in ids]


def _catalogues(workspace: Workspace, among: Sequence[Stack], names: Sequence[str]) -> dict[str, Catalogue]:
    """By stack, for looking these names up. One that none of them has is refused."""
    found = {stack.id: FlagStore(workspace.db, stack.id).catalogue() for stack in among if names}
    for stack_id, catalogue in found.items():
        catalogue.ops += tunings.models(workspace.db, stack_id)
    full = [op.name for one in found.values() for op in one.ops]
    known = [*full, *map(overrides.short_name, full), *(f.name for one in found.values() for f in one.features)]
    for name in names:
        if name not in known:
            raise BadInput(f"no flag is named {name!r}; {suggest(name, known)}")
    return found


def _op_named(catalogue: Catalogue, name: str) -> str | None:
    """The full name of the op that this means, if the stack has one."""
    known: dict[str, FlagValue] = {op.name: {} for op in catalogue.ops}
    return flag_queries.full_name(name, known) if overrides.matching(name, known) else None


def _flip(flip: flag_queries.Flip) -> Entry:
    return dict(flip) | {"at": flip.at.isoformat()}


def _pins(state: flag_queries.State) -> list[Entry]:
    return [pin_entries.entry(pin) for pin in state.pins]


def _feature(workspace: Workspace, state: flag_queries.State, feature: FeatureInfo) -> Entry:
    by_evidence = FlagStore(workspace.db, state.stack_id).all()
    found: Entry = {
        "kind": "feature",
        "value": bool(state.value),
        "by_evidence": any(flag.value for flag in by_evidence if flag.name == feature.name),
        "reproduce": command(workspace, "probe", feature.name),
    }
    if (row := EvidenceStore(workspace.db, state.stack_id).probe(feature)) is None:
        return found | {"status": Status.UNKNOWN, "reason": "it hasn't been probed", "details": {}, "output": ""}
    return found | {"status": row.status, "reason": row.reason, "details": row.details, "output": row.output}


def _model(workspace: Workspace, flag: flag_queries.State) -> Entry | None:
    """With the latest tuning of each kind of step."""
    if not (found := tunings.newest_first(workspace.db, stack_id=flag.stack_id, model=flag.name)):
        return None
    stored = {one.name: one.value for one in FlagStore(workspace.db, flag.stack_id).all()}
    last, latest = found[0], {tuning.step: tuning for tuning in reversed(found)}
    return {
        "kind": "model",
        "value": flag.value,
        "by_evidence": stored.get(flag.name, {}),
        "tunings": [tuning.model_dump() for tuning in latest.values()],
        "reproduce": command(workspace, "tune", *(("--workload", last.workload) if last.workload else ()))
        + ("" if last.workload else f" -- {shlex.quote(last.command)}"),
    }


def _op(workspace: Workspace, flag: flag_queries.State) -> Entry:
    state = ops.state(workspace.db, flag.stack_id, flag.name)
    checks, timings = ops.results(workspace.db, flag.stack_id, state.op)
    reasons = state.decision.reasons
    untimed = {b: {v: "it is pinned, and not timed here"} for b, v in state.choices.items() if b not in reasons}
    return {
        "kind": "op",
        "value": state.choices,
        "by_evidence": state.by_evidence,
        "variants": [variant.model_dump() for variant in ops.variants(state, functools.partial(command, workspace))],
        "unchecked": state.op.unchecked,
        "buckets": [
            {"bucket": bucket, "choice": pinning.value_at(state.choices, bucket), "reasons": why}
            for bucket, why in (reasons | untimed).items()
        ],
        "recorded": state.recorded,
        "checks": checks,
        "timings": timings,
        "reproduce": command(workspace, "check", "--op", flag.name, "--again", "--offline"),
    }
