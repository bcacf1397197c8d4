"""One stack's flags: setting them with their history, laying pins over them, and publishing the flags file."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from kernelgate.flags import candidate_overlay, file, graphs, paths
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core.records import Catalogue, OpInfo
from kernelgate.service.store import flag_versions, format_guard, locks, pinning, safety_pins, stacks, tunings
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.flag_versions import Flag, Standing
from kernelgate.service.store.pinning import Scope, word
from kernelgate.service.store.schema import FlagRow, FlipRow, PinRow, ProbeRow, RunRow, StackRow
from kernelgate.status import Status

__all__ = ["HELD", "LAPSED", "RESUMED", "Flag", "FlagStore", "Mirror", "catch_up"]

HELD, LAPSED, RESUMED = "held", "lapsed", "resumed"
_mirrors: WeakKeyDictionary[object, dict[Path, "Mirror"]] = WeakKeyDictionary()  # by engine, which threads share
_FLAGS = (
    select(FlagRow.name, FlagRow.version, FlagRow.value, FlagRow.basis)
    .filter_by(stack_id=bindparam("stack"))
    .order_by(FlagRow.name)
)


@dataclasses.dataclass
class FlagStore:
    db: Session
    stack_id: str

    def all(self) -> list[Flag]:
        """As the evidence has them, for the latest version of each."""
        rows = self.db.execute(_FLAGS, {"stack": self.stack_id})
        return [Flag(name, version, value, cast(file.Basis, basis)) for name, version, value, basis in rows]

    def in_force(self) -> list[Flag]:
        """With pins laid over them: what lookups read."""
        flags, pins = {flag.name: flag for flag in self.all()}, self.pins()
        for pin in pins:
            # An empty flag of `ID+HASH` would hide the other buckets of the flag that it is laid over.
            if pin.bucket is None or pin.stack_id == self.stack_id:
                flags.setdefault(pin.flag, Flag(pin.flag, "", False if isinstance(pin.value, bool) else {}, {}))
        return self._pinned((flags[name] for name in sorted(flags)), pins)

    def pinned(self, flags: Iterable[Flag]) -> list[Flag]:
        """Flags that aren't set yet, as lookups would read them."""
        return self._pinned(flags, self.pins())

    def values(self) -> dict[str, file.FlagValue]:
        return {flag.name: flag.value for flag in self.in_force()}

    def pins(self) -> list[PinRow]:
        """All that hold on this stack, whichever they were made on."""
        query = select(PinRow).where(safety_pins.holding_on(self.db, self.stack_id)).order_by(PinRow.flag, PinRow.id)
        return list(self.db.scalars(query.execution_options(populate_existing=True)))  # other processes change them

    def add_pin(self, pin: PinRow) -> None:
        self.db.add(pin)

    def remove_pin(self, pin: PinRow) -> None:
        self.db.delete(pin)

    def is_own(self, pin: PinRow) -> bool:
        """Any other is a pin to `baseline` or `off`, and beats those of the stack's own."""
        return pin.model is None and pin.stack_id == self.stack_id

    def catalogue(self) -> Catalogue:
        return Catalogue.model_validate(stacks.catalogue(self.db, self.stack_id))

    def choices(self, op: OpInfo) -> dict[str, str]:
        """An op's flag, if it was set for this version. Lookups ignore one that wasn't."""
        row = self.db.get(FlagRow, (self.stack_id, op.name))
        found = (flag.value for flag in (flag_versions.stored(row) if row else ()) if flag.version == op.version)
        return next((value for value in found if isinstance(value, dict)), {})

    def set(self, run: int, flag: Flag, reasons: str | Mapping[str, str]) -> list[FlipRow]:
        """Give the flips that this makes. `reasons` is one for all, or one for each bucket."""
        row, old = self.db.get(FlagRow, (self.stack_id, flag.name)), flag._replace(value=type(flag.value)())
        known = flag_versions.stored(row) if row and isinstance(row.value, type(flag.value)) else []
        old = next((one for one in known if flag_versions.replaces(flag, one)), known[0] if known else old)
        # A flag from before schema 0007 rests on a weaker check, so it serves only until the op is next checked.
        kept = [one for one in known if row and row.earlier is not None and not flag_versions.replaces(flag, one)]
        before, after = self._pinned((old, flag), self.pins())
        effective = pinning.changes(before.value, after.value)
        self.db.merge(flag_versions.row_of(self.stack_id, flag, [self._standing(one).upheld(one) for one in kept]))
        stacks.mark_changed(self.db, [self.stack_id])  # publishing does too, but the run may not get that far
        self._just_set[flag.name] = run
        flips = []
        for bucket, (was, new) in (pinning.changes(old.value, flag.value) | effective).items():
            reason = reasons if isinstance(reasons, str) else reasons.get(bucket or "", "the op's source changed")
            if held := bucket not in effective:
                reason = f"not in force, as it was pinned to {word(pinning.value_at(after.value, bucket))}; {reason}"
            flips.append(self.note(run, flag.name, bucket, was, new, reason, pin=HELD if held else None))
        return flips

    def note(
        self,
        run: int,
        flag: str,
        bucket: str | None,
        old: Any,
        new: Any,
        reason: str,
        *,
        taken_back: bool = False,
        **more: str | None,
    ) -> FlipRow:
        about = {"stack_id": self.stack_id, "run_id": run, "flag": flag, "bucket": bucket}
        self.db.add(flip := FlipRow(**about, old=old, new=new, reason=reason, taken_back=taken_back, **more))
        return flip

    def history(self, name: str) -> Sequence[FlipRow]:
        return self.db.scalars(select(FlipRow).filter_by(stack_id=self.stack_id, flag=name).order_by(FlipRow.id)).all()

    def scope(self, name: str, value: bool | str, bucket: str | None) -> Scope:
        """Where a pin to this value would apply, as things stand."""
        if safety_pins.is_safe(value):
            return Scope([])
        found = self._scope_by_evidence(name, value, bucket)
        safety = {pin.bucket: pin for pin in self.pins() if pin.flag == name and not self.is_own(pin)}
        buckets: list[str | None] = [*found.buckets] or [bucket]
        safety |= {graphs.entry(name): pin for name, pin in safety.items() if name}
        if pin := safety.get(None) or (safety[buckets[0]] if safety.keys() >= set(buckets) else None):
            held = f"a safety pin holds it at {word(pin.value)} {pinning.reach(pin)} ({pin.who}: {pin.why})"
            return Scope([], f"{held}, until that is unpinned")
        return found

    def _scope_by_evidence(self, name: str, value: bool | str, bucket: str | None) -> Scope:
        if models := tunings.newest_first(self.db, stack_id=self.stack_id, model=name):
            version = next((flag.version for flag in self.all() if flag.name == name), None)
            return pinning.model_scope([one for one in models if one.version == version], str(value), bucket)
        flags, catalogue = {flag.name: flag for flag in self.in_force()}, self.catalogue()
        evidence = EvidenceStore(self.db, self.stack_id)
        if value is True:
            probe = next((evidence.probe(feature) for feature in catalogue.features if feature.name == name), None)
            if probe and probe.status != Status.SUPPORTED:
                return Scope([], f"its probe says {probe.status}: {probe.reason}")
            on = any(flag.value for flag in self.all() if flag.name == name)
            return Scope([], None if probe and on else "no check has found it supported", unchecked=on)
        op = next((op for op in catalogue.ops if op.name == name), None)
        if op is None or name not in flags or flags[name].version != op.version:
            return Scope([], "this version of the op hasn't been through `kernelgate check`")
        features_on = frozenset(flag.name for flag in flags.values() if flag.value is True)
        return pinning.scope(op, dataclasses.replace(evidence.of(op, []), features_on=features_on), str(value), bucket)

    def judge_pins(self) -> Iterator[PinRow]:
        """Bring each up to date with the evidence. Gives those that changed, one by one as they do."""
        for pin in self.pins():
            found = self.scope(pin.flag, pin.value, pin.bucket)
            # Evidence may have been retired. Like the flag itself, a pin stands until the new evidence is in.
            fewer = not found.problem and set(found.buckets) < set(pin.buckets)
            if (found.unchecked or fewer) and pin.flag not in self._just_set:
                continue
            if (pin.buckets, pin.lapsed) != (found.buckets, found.problem):
                pin.buckets, pin.lapsed = found.buckets, found.problem
                yield pin

    def entry(self) -> file.StackFlags:
        """As a flags file has them: with pins, and with each op's earlier versions."""
        flags, pins = self.in_force(), self.pins()
        found = self._entry(flags, pins)
        # A feature that a probe has ever found wanting stays off, even while it is being probed anew.
        wanting = ProbeRow.status.not_in((Status.UNKNOWN, Status.SUPPORTED))
        off = {*self.db.scalars(select(ProbeRow.name).filter_by(stack_id=self.stack_id).where(wanting).distinct())}
        off |= {pin.flag for pin in pins if pin.value is False}
        found["basis"] |= {f.name: {"unanswered": True} for f in flags if f.value is False and f.name not in off}
        return found

    def document(self, staged: Sequence[Flag] = ()) -> bytes:
        """A flags file for trials: the evidence's flags with `staged` laid over them, and no pins."""
        entry = self._entry((*self.all(), *staged), [])
        for flag in staged:
            entry.get("earlier", {}).pop(flag.name, None)
        return self._dumps(entry)

    def publish(self, home: Path) -> None:
        """Commit, then write the file. If the second step is lost, the next run makes it."""
        with self.publishing(home) as stores:
            stores.append(self)
        _mirrors.setdefault(self.db.get_bind(), {}).setdefault(home, Mirror(home)).refresh(self.db)

    @contextlib.contextmanager
    def publishing(self, home: Path) -> Iterator[list["FlagStore"]]:
        """Around a change that is published at once, for the stacks that the caller adds to the list.

        Publishers take turns, and each reads the store in its turn.
        """
        with _turn(self.db, home):
            format_guard.refuse(paths.flags_file(home, self.stack_id))
            stores = [self] if self.stack_id in safety_pins.with_own_flags(self.db) else []
            try:
                self._follow_catalogue()
                self._note_lapses()
                _commit_as_changed(self.db, stores)
                yield stores
                _commit_as_changed(self.db, stores)
            except BaseException:
                self.db.rollback()
                raise
            finally:
                _write_all(self.db, home, stores)

    def _entry(self, given: Iterable[Flag], pins: Sequence[PinRow]) -> file.StackFlags:
        """Of two flags with one name, the later counts."""
        flags, earlier = {flag.name: flag for flag in given}, {}
        for row in self._rows_with_earlier():
            earlier[row.name] = {one.version: self._earlier(one, pins) for one in flag_versions.stored(row)[1:]}
        found = file.StackFlags(
            description=self.db.scalars(select(StackRow.description).filter_by(id=self.stack_id)).one(),
            flags={name: flag.value for name, flag in flags.items()},
            basis={name: flag.basis for name, flag in flags.items() if flag.has_basis or name in earlier},
        )
        return {**found, "earlier": earlier} if earlier else found

    def _earlier(self, flag: Flag, pins: Sequence[PinRow]) -> file.Version:
        """A pinned variant runs where this version's was checked right. Lookups see to the features that it needs."""
        standing = self._standing(flag)
        flag = standing.upheld(flag)

        def buckets(pin: PinRow) -> list[str]:
            right = [bucket for bucket, name in standing.right if name == pin.value]
            return right if pin.bucket is None else [pin.bucket] if graphs.bucket_of(pin.bucket) in right else []

        flag = flag.ranked(pinning.rankings(flag.rankings, self._in_order(pins, flag.name), set(), buckets))
        return file.Version(value=cast(dict[str, str], flag.value), basis=flag.basis)

    def _standing(self, flag: Flag) -> Standing:
        return Standing.of(self.db, self.stack_id, flag)

    def _rows_with_earlier(self) -> list[FlagRow]:
        query = select(FlagRow).filter_by(stack_id=self.stack_id).execution_options(populate_existing=True)
        return [row for row in self.db.scalars(query) if row.earlier]

    def _follow_catalogue(self) -> None:
        """Make the version that was last seen the latest, so that a check is compared with its own last result."""
        rows = self._rows_with_earlier()
        seen = {op.name: op.version for op in self.catalogue().ops} if rows else {}
        for row in rows:
            known = flag_versions.stored(row)
            if flag := next((one for one in known[1:] if one.version == seen.get(row.name)), None):
                known.remove(flag)
                self.db.merge(flag_versions.row_of(self.stack_id, self._standing(flag).without_failed(flag), known))

    def _in_order(self, pins: Sequence[PinRow], op: str) -> list[PinRow]:
        """The weakest first: a narrower pin beats a wider one, and a safety pin beats both."""
        mine = [pin for pin in pins if pin.flag == op and isinstance(pin.value, str)]
        return sorted(mine, key=lambda pin: (not self.is_own(pin), pin.bucket is not None, graphs.is_entry(pin.bucket)))

    @property
    def _just_set(self) -> dict[str, int]:
        """The flags that were set through this connection since it last published, each with its run."""
        return cast(dict[str, int], self.db.info.setdefault(("flags set", self.stack_id), {}))

    def _note_lapses(self) -> None:
        if lapsed := {pin.id: pin.lapsed for pin in self.pins()}:
            run = max(self._just_set.values(), default=0) or self.db.scalar(select(func.max(RunRow.id))) or 0
            before = self.values()
            for pin in self.judge_pins():
                after = self.values()
                changes = pinning.changes(before[pin.flag], after[pin.flag])
                if not changes and bool(lapsed[pin.id]) != bool(pin.lapsed):
                    changes = {pin.bucket: (pinning.value_at(after[pin.flag], pin.bucket),) * 2}
                for bucket, (old, new) in changes.items():
                    state, what = RESUMED, "applies"
                    if pin.lapsed or (bucket and not any(graphs.holds(one, bucket) for one in pin.buckets)):
                        state, what = LAPSED, f"no longer applies: {pin.lapsed or 'it is unchecked in this bucket'}"
                    self.note(run, pin.flag, bucket, old, new, f"the pin to {word(pin.value)} {what}", pin=state)
                before = after
        self._just_set.clear()

    def _pinned(self, flags: Iterable[Flag], pins: Sequence[PinRow]) -> list[Flag]:
        if not pins:
            return list(flags)
        off = {pin.flag for pin in pins if pin.value is False}
        ops = self.catalogue().ops if off else []
        barred = {op.name: {variant.name for variant in op.variants if off & set(variant.requires)} for op in ops}
        found = []
        for flag in flags:
            if isinstance(flag.value, dict):
                mine = self._in_order(pins, flag.name)
                if any(pin.value == BASELINE and not pin.lapsed for pin in mine):
                    flag = flag._replace(basis=flag.basis | file.Basis(pinned=True))
                found.append(flag.ranked(pinning.rankings(flag.rankings, mine, barred.get(flag.name, set()))))
            else:
                found.append(flag._replace(value=flag.value and flag.name not in off))
        return found

    def _dumps(self, entry: file.StackFlags) -> bytes:
        return file.dumps({candidate_overlay.plain_id(self.stack_id): entry})

    def _write(self, path: Path) -> None:
        content = self._dumps(self.entry())
        with contextlib.suppress(OSError):
            for draft in path.parent.glob(f".{path.name}.*.tmp"):  # of a publisher that was killed
                draft.unlink()
        with contextlib.suppress(OSError):
            if path.read_bytes() == content:
                return
        paths.write_atomically(path, content)


def catch_up(db: Session, home: Path) -> None:
    """Publish the safety pins that a migration widened, or that a killed command left unwritten."""
    # A database that has never held a pin may be another than the one that this folder follows.
    if safety_pins.is_published(db, home) or not db.scalar(select(FlipRow.id).filter_by(action="pin").limit(1)):
        return
    with _turn(db, home):
        stores = [FlagStore(db, stack_id) for stack_id in sorted(safety_pins.with_own_flags(db))]
        for store in stores:
            store._note_lapses()
        db.commit()
        _write_all(db, home, stores)


@contextlib.contextmanager
def _turn(db: Session, home: Path) -> Iterator[None]:
    db.commit()  # waiting with the database locked would block whoever has the turn
    home.mkdir(parents=True, exist_ok=True)
    with locks.exclusive(db.get_bind().engine, home, "publish"):
        format_guard.refuse(paths.pins_file(home))
        yield


def _commit_as_changed(db: Session, stores: Sequence[FlagStore]) -> None:
    stacks.mark_changed(db, [store.stack_id for store in stores])
    db.commit()


def _write_all(db: Session, home: Path, stores: Sequence[FlagStore]) -> None:
    """A file that can't be written keeps none of the others from it."""
    with contextlib.ExitStack() as writes:  # which runs them last to first
        writes.callback(safety_pins.publish, db, home)
        for stack_id in dict.fromkeys(store.stack_id for store in stores):
            with contextlib.suppress(format_guard.NewerData):
                format_guard.refuse(path := paths.flags_file(home, stack_id))
                writes.callback(FlagStore(db, stack_id)._write, path)


class Mirror:
    """Keeps a state folder's flags files in step with a database that other machines publish to.

    It follows every stack: programs with other stacks may read the folder, and an upgrade finds its flags ready.
    """

    def __init__(self, home: Path) -> None:
        self._home = home
        self._written: dict[str, object] = {}

    def refresh(self, db: Session) -> list[str]:
        """Gives the stacks that were behind, or whose file was deleted or edited. With none, it reads little."""
        if not locks.is_shared(engine := db.get_bind().engine):
            return []
        published = select(StackRow.id, StackRow.published).order_by(StackRow.published.desc())
        found = [(stack_id, time) for stack_id, time in db.execute(published) if time]
        behind = []
        for stack_id, time in found:
            path = paths.flags_file(self._home, stack_id)
            if self._written.get(stack_id) != self._stamp(path, time):
                with locks.exclusive(engine, self._home, "publish"):
                    with contextlib.suppress(format_guard.NewerData):
                        format_guard.refuse(path)
                        FlagStore(db, stack_id)._write(path)
                    self._written[stack_id] = self._stamp(path, time)
                behind.append(stack_id)
        if not safety_pins.is_published(db, self._home):
            with locks.exclusive(engine, self._home, "publish"), contextlib.suppress(format_guard.NewerData):
                format_guard.refuse(paths.pins_file(self._home))
                safety_pins.publish(db, self._home)
        return behind

    @staticmethod
    def _stamp(path: Path, time: datetime) -> object:
        try:
            status = path.stat()
        except OSError:
            return None, None
        return time, status.st_size, status.st_ctime_ns
