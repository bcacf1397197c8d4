"""What a person may do to a flag: pin it, unpin it, and roll it back. Each gives the flips that it recorded."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import orm, select

from kernelgate.flags import overrides
from kernelgate.flags.overrides import BASELINE
from kernelgate.service import export, markup
from kernelgate.service.errors import BadInput, Conflict, NotFound, Unfinished, suggest
from kernelgate.service.records import FeatureInfo, OpInfo
from kernelgate.service.report import Entry
from kernelgate.service.session import Session
from kernelgate.service.store import pinning
from kernelgate.service.store.flags import HELD, FlagStore
from kernelgate.service.store.pinning import word
from kernelgate.service.store.schema import CheckRow, FlipRow, PinRow, RunRow, StackRow, now

ACTIONS = ("pin", "unpin", "rollback")
_MOST = {"who": 200, "why": 2000}  # characters


def entry(row: PinRow) -> Entry:
    fields = {name: getattr(row, name) for name in ("flag", "bucket", "value", "who", "why", "lapsed")}
    return fields | {"applies": row.lapsed is None, "at": row.at.isoformat()}


def pin(
    session: Session,
    stack_id: str,
    flag: str,
    value: bool | str,
    bucket: str | None,
    who: str,
    why: str,
    trigger: str = "api",
) -> list[FlipRow]:
    """With no bucket, it takes the place of all the flag's pins."""
    action = _Action(session, stack_id, flag, who, why, trigger)
    action.require_bucket(bucket)
    with action.recorded("pin", bucket):
        action.hold(_value(action.subject, value), bucket)
    return action.flips


def unpin(
    session: Session, stack_id: str, flag: str, bucket: str | None, who: str, why: str, trigger: str = "api"
) -> list[FlipRow]:
    """With no bucket, all the flag's pins go."""
    action = _Action(session, stack_id, flag, who, why, trigger)
    action.require_bucket(bucket)
    with action.recorded("unpin", bucket):
        if not action.release(bucket):
            if any(row.flag == action.name and row.bucket is None for row in action.store.pins()):
                raise Conflict(f"{action.name} is pinned for all buckets; unpin it with no bucket")
            raise Conflict(f"{action.name} isn't pinned{' in that bucket' if bucket else ''} on stack {stack_id}")
    return action.flips


def rollback(
    session: Session,
    stack_id: str,
    flag: str,
    flip_id: int | None,
    who: str,
    why: str,
    trigger: str = "api",
    bucket: str | None = None,
) -> list[FlipRow]:
    """Back to before a flip, or before the last run or action that changed the flag. What it restores is pinned."""
    action = _Action(session, stack_id, flag, who, why, trigger)
    action.require_bucket(bucket)
    with action.recorded("rollback", bucket):
        whole = action.store.history(action.name)
        history = [flip for flip in whole if bucket in (None, flip.bucket)]
        if flip_id is None:
            flip_id = _last_change(history)
            if flip_id is None:
                raise Conflict(f"{action.name} has never changed on stack {stack_id}, so there is nothing to roll back")
        elif flip_id not in (flip.id for flip in whole):
            raise NotFound(f"{action.name} has no flip {flip_id} on stack {stack_id}")
        current = action.store.values().get(action.name, False)
        earlier = {one: old for one, (old, _) in net([f for f in history if f.id >= flip_id]).items()}
        wanted = {one: old for one, old in earlier.items() if old != pinning.value_at(current, one)}
        if not wanted:
            raise Conflict(f"{action.name} is already as it was before flip {flip_id}")
        for one, value in wanted.items():
            action.hold(value, one)
    return action.flips


def net(flips: Sequence[FlipRow]) -> dict[str | None, tuple[bool | str, bool | str]]:
    """What one flag's flips, oldest first, come to for lookups: each changed bucket's first and last value."""
    found: dict[str | None, tuple[bool | str, bool | str]] = {}
    for flip in flips:
        if not flip.taken_back and flip.pin != HELD:
            found[flip.bucket] = (found[flip.bucket][0] if flip.bucket in found else flip.old, flip.new)
    return {bucket: (old, new) for bucket, (old, new) in found.items() if old != new}


def require_stack(db: orm.Session, stack_id: str) -> None:
    if stack_id not in (known := db.scalars(select(StackRow.id)).all()):
        raise NotFound(f"no stack has the id {stack_id!r}; {suggest(stack_id, known)}")


def subject(db: orm.Session, stack_id: str, name: str) -> FeatureInfo | OpInfo:
    """The feature or op that a full or short name means on a stack."""
    require_stack(db, stack_id)
    catalogue = FlagStore(db, stack_id).catalogue()
    features, ops = {feature.name: feature for feature in catalogue.features}, {op.name: op for op in catalogue.ops}
    if name in features:
        return features[name]
    if len(found := overrides.matching(name, ops)) > 1:
        raise BadInput(f"{name} may mean {' or '.join(found)}; give the full name")
    if not found:
        known = [*ops, *map(overrides.short_name, ops), *features]
        raise NotFound(f"no flag is named {name!r} on stack {stack_id}; {suggest(name, known)}")
    return ops[found[0]]


class _Action:
    def __init__(self, session: Session, stack_id: str, flag: str, who: str, why: str, trigger: str) -> None:
        self.session, self.store, self.trigger = session, FlagStore(session.db, stack_id), trigger
        self.subject = subject(session.db, stack_id, flag)
        self.name, self.who, self.why = self.subject.name, _said("who", who), _said("why", why)
        self.flips: list[FlipRow] = []

    def require_bucket(self, bucket: str | None) -> None:
        """A mistyped one would otherwise be pinned, to no effect."""
        if bucket is None:
            return
        if isinstance(self.subject, FeatureInfo):
            raise BadInput(f"{self.name} is a feature, and only an op has buckets")
        db, stack_id, value = self.session.db, self.store.stack_id, self.store.values().get(self.name)
        checked = db.scalars(select(CheckRow.bucket).filter_by(stack_id=stack_id, name=self.name).distinct())
        flipped = db.scalars(select(FlipRow.bucket).filter_by(stack_id=stack_id, flag=self.name).distinct())
        known = {name for name in (*checked, *flipped, *(value if isinstance(value, dict) else ())) if name}
        if bucket not in known:
            raise BadInput(f"{self.name} has no bucket {bucket!r}; {suggest(bucket, known)}")

    def hold(self, value: bool | str, bucket: str | None) -> None:
        found = self.store.scope(self.name, value, bucket)
        if found.problem:
            where = f" in {bucket}" if bucket else ""
            raise Conflict(f"{self.name} can't be held at {word(value)}{where}: {found.problem}")
        self.release(bucket)
        about = {"stack_id": self.store.stack_id, "flag": self.name, "bucket": bucket}
        self.session.db.add(PinRow(**about, value=value, buckets=found.buckets, who=self.who, why=self.why))

    def release(self, bucket: str | None) -> bool:
        rows = [row for row in self.store.pins() if row.flag == self.name and bucket in (None, row.bucket)]
        for row in rows:
            self.session.db.delete(row)
        return bool(rows)

    @contextlib.contextmanager
    def recorded(self, command: str, bucket: str | None) -> Iterator[None]:
        """All of the change is kept, or none of it."""
        try:
            with self.store.publishing(self.session.home):
                before = self.store.values()
                yield
                list(self.store.judge_pins())  # a feature's pin bears on those of the variants that need it
                self._record(command, bucket, before)
        except OSError as error:
            kept = f"the {command} is recorded, but" if self.flips else "nothing changed, since"
            raise Unfinished(f"{kept} the flags file can't be written: {error.strerror}") from None
        export.keep_reasons(self.session.db, self.session.home, self.store.stack_id)
        if warning := export.shadow(self.session.home, self.store.stack_id):
            self.session.progress.say(warning)

    def _record(self, command: str, bucket: str | None, before: Mapping[str, bool | dict[str, str]]) -> None:
        db, time = self.session.db, now()
        about = {"command": command, "trigger": self.trigger, "who": self.who, "why": self.why}
        db.add(run := RunRow(**about, python="", status="done", started=time, finished=time))
        db.flush()
        after = self.store.values()
        value = after.pop(self.name, {} if isinstance(self.subject, OpInfo) else False)
        # An action that changes no value is still history.
        buckets: list[str | None] = [*value] if isinstance(value, dict) and value and not bucket else [bucket]
        same = {one: (pinning.value_at(value, one),) * 2 for one in buckets}
        changes = {self.name: pinning.changes(before.get(self.name), value) or same}
        changes |= {name: pinning.changes(before.get(name), other) for name, other in after.items()}
        for name, changed in changes.items():
            reason = self.why if name == self.name else f"by the {command} of {self.name}: {self.why}"
            self.flips += [
                self.store.note(run.id, name, one, old, new, reason, action=command, who=self.who)
                for one, (old, new) in changed.items()
            ]


def _value(of: FeatureInfo | OpInfo, given: bool | str) -> bool | str:
    if isinstance(of, FeatureInfo):
        value = given if isinstance(given, bool) else overrides.WORDS.get(given.strip().lower())
        if value is None:
            raise BadInput(f"{of.name} is a feature, which is pinned on or off, not to {given!r}")
        return value
    names = [BASELINE, *(variant.name for variant in of.variants)]
    if given in names:
        return given
    if given is False or overrides.WORDS.get(str(given).strip().lower()) is False:
        return BASELINE
    raise BadInput(f"{of.name} has no variant {word(given)!r}; {suggest(word(given), names)}")


def _last_change(history: Sequence[FlipRow]) -> int | None:
    """The first flip of the last run or action that left the flag otherwise than it found it."""
    runs = [list(flips) for _, flips in itertools.groupby(history, key=lambda flip: flip.run_id)]
    return next((flips[0].id for flips in reversed(runs) if net(flips)), None)


def _said(what: str, given: str) -> str:
    text = markup.plain(given.encode(errors="replace").decode())
    if not text:
        raise BadInput(f"say {what}: it is kept in the flag's history")
    if len(text) > _MOST[what]:
        raise BadInput(f"{what} is over the limit of {_MOST[what]} characters")
    return text
