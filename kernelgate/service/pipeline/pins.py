"""What a person may do to a flag: pin it, unpin it, and roll it back. Each gives the flips on that stack.

Given the `revision` of the flag that the person saw, each is refused if the flag has changed since.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelgate.flags import candidate_overlay, file, graphs, overrides
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core import markup
from kernelgate.service.core.errors import BadInput, Conflict, NotFound, Unfinished, suggest
from kernelgate.service.core.records import FeatureInfo, OpInfo
from kernelgate.service.run import Run
from kernelgate.service.store import export, flag_revisions, pinning, runs, safety_pins, stacks, tunings
from kernelgate.service.store.database import Database
from kernelgate.service.store.flags import HELD, FlagStore
from kernelgate.service.store.pinning import word
from kernelgate.service.store.schema import FlipRow, PinRow, RunRow, now

ACTIONS = ("pin", "unpin", "rollback")
_MOST = {"who": 200, "why": 2000}  # characters


def net(flips: Sequence[FlipRow]) -> dict[str | None, tuple[bool | str, bool | str]]:
    """What one flag's flips, oldest first, come to for lookups: each changed bucket's first and last value."""
    found: dict[str | None, tuple[bool | str, bool | str]] = {}
    for flip in flips:
        if not flip.taken_back and flip.pin != HELD:
            found[flip.bucket] = (found[flip.bucket][0] if flip.bucket in found else flip.old, flip.new)
    return {bucket: (old, new) for bucket, (old, new) in found.items() if old != new}


def subject(db: Database, stack_id: str, name: str) -> FeatureInfo | OpInfo:
    """The feature or op that a full or short name means on a stack, or else in a safety pin that holds on it."""
    stacks.require(db, stack_id)
    store = FlagStore(db, stack_id)
    catalogue = store.catalogue()
    features, ops = {feature.name: feature for feature in catalogue.features}, {op.name: op for op in catalogue.ops}
    if name not in features and not overrides.matching(name, ops):
        for one in (stack_id, *(row.stack_id for row in store.pins())):
            ops = {model.name: model for model in tunings.models(db, one)} | ops
        for row in store.pins():
            origin = FlagStore(db, row.stack_id).catalogue()
            features |= {feature.name: feature for feature in origin.features if feature.name == row.flag}
            ops |= {op.name: op for op in origin.ops if op.name == row.flag}
    if name in features:
        return features[name]
    if len(found := overrides.matching(name, ops)) > 1:
        raise BadInput(f"{name} may mean {' or '.join(found)}; give the full name")
    if not found:
        known = [*ops, *map(overrides.short_name, ops), *features]
        raise NotFound(f"no flag is named {name!r} on stack {stack_id}; {suggest(name, known)}")
    return ops[found[0]]


@dataclass
class Action:
    """One person's one change to a flag, which is made by calling `pin`, `unpin` or `rollback`."""

    run: Run
    stack_id: str
    flag: str  # a full or short name
    bucket: str | None
    who: str
    why: str
    trigger: str = "api"
    revision: str | None = None

    def __post_init__(self) -> None:
        self.db = self.run.workspace.db
        self.store, self.subject = FlagStore(self.db, self.stack_id), subject(self.db, self.stack_id, self.flag)
        self.name, self.who, self.why = self.subject.name, _said("who", self.who), _said("why", self.why)
        self.flips: list[FlipRow] = []
        self._require_bucket(self.bucket)

    def pin(self, value: bool | str, *, only_this_stack: bool = False) -> list[FlipRow]:
        """A pin to `baseline` or `off` holds on every stack with this model of GPU or CPU, unless it is narrowed.

        With no bucket, it takes the place of all the flag's pins on this stack. It lifts no wider one.
        """
        value = _value(self.subject, value)
        wide = safety_pins.is_safe(value) and not only_this_stack
        with self._recorded("pin", wide=wide, value=value, only_this_stack=only_this_stack):
            self._hold(value, self.bucket, safety_pins.model(self.db, self.stack_id) if wide else None)
        return self.flips

    def unpin(self) -> list[FlipRow]:
        """With no bucket, all the flag's pins that hold on this stack go, from every stack that they hold on."""
        with self._recorded("unpin", wide=True):
            if not self._release(bucket := self.bucket, lambda _: True):
                if any(row.bucket is None for row in self._pins()):
                    raise Conflict(f"{self.name} is pinned for all buckets; unpin it with no bucket")
                if bucket and any(graphs.holds(row.bucket, bucket) for row in self._pins()):
                    raise Conflict(f"{self.name} is pinned for the whole bucket; unpin {graphs.bucket_of(bucket)!r}")
                where = " in that bucket" if bucket else ""
                raise Conflict(f"{self.name} isn't pinned{where} on stack {self.stack_id}")
        return self.flips

    def rollback(self, flip_id: int | None = None) -> list[FlipRow]:
        """Back to before a flip, or before the last run or action that changed the flag. What it restores is pinned.

        To undo the action that made a safety pin is to lift that pin.
        """
        with self._recorded("rollback", wide=True, flip=flip_id):
            whole = self.store.history(self.name)
            history = [flip for flip in whole if self.bucket in (None, flip.bucket)]
            if flip_id is None:
                flip_id = _last_change(history)
                if flip_id is None:
                    raise Conflict(
                        f"{self.name} has never changed on stack {self.stack_id}, so there is nothing to roll back"
                    )
            elif flip_id not in (flip.id for flip in whole):
                raise NotFound(f"{self.name} has no flip {flip_id} on stack {self.stack_id}")
            current = self.store.values().get(self.name, False)
            undone = [flip for flip in history if flip.id >= flip_id]
            earlier = {one: old for one, (old, _) in net(undone).items()}
            wanted = {one: old for one, old in earlier.items() if old != pinning.value_at(current, one)}
            if not wanted:
                raise Conflict(f"{self.name} is already as it was before flip {flip_id}")
            freed = [flip for flip in undone if not safety_pins.is_safe(wanted.get(flip.bucket, False))]
            self._release(
                self.bucket, lambda row: not self.store.is_own(row) and any(_made(flip, row) for flip in freed)
            )
            for one in sorted(wanted, key=graphs.is_entry):  # a bucket's pin would replace that of its captured calls
                self._hold(wanted[one], one)
        return self.flips

    def _require_bucket(self, bucket: str | None) -> None:
        """A mistyped one would otherwise be pinned, to no effect."""
        if bucket is None:
            return
        if isinstance(self.subject, FeatureInfo):
            raise BadInput(f"{self.name} is a feature, and only an op has buckets")
        db, value = self.db, self.store.values().get(self.name)
        alike = safety_pins.stacks_of(db, safety_pins.model(db, self.stack_id))  # this one may be unchecked
        known = stacks.buckets(db, alike, self.name) | set(filter(None, value if isinstance(value, dict) else ()))
        if bucket not in known and (graphs.bucket_of(bucket) not in known or not self.subject.cases):
            raise BadInput(f"{self.name} has no bucket {bucket!r}; {suggest(bucket, known)}")

    def _hold(self, value: bool | str, bucket: str | None, model: str | None = None) -> None:
        found = self.store.scope(self.name, value, bucket)
        if found.problem:
            where = f" in {bucket}" if bucket else ""
            raise Conflict(f"{self.name} can't be held at {word(value)}{where}: {found.problem}")
        for name in {bucket, bucket and graphs.entry(bucket)}:
            self._release(name, lambda row: self.store.is_own(row) or (model is not None and row.model == model))
        about = {"stack_id": self.stack_id, "flag": self.name, "bucket": bucket, "model": model}
        self.store.add_pin(PinRow(**about, value=value, buckets=found.buckets, who=self.who, why=self.why))

    def _release(self, bucket: str | None, among: Callable[[PinRow], bool]) -> bool:
        rows = [row for row in self._pins() if bucket in (None, row.bucket) and among(row)]
        for row in rows:
            self.store.remove_pin(row)
        return bool(rows)

    @contextlib.contextmanager
    def _recorded(self, command: str, *, wide: bool, **request: object) -> Iterator[None]:
        """All of the change is kept, or none of it. It may reach the model's other stacks only if it is `wide`."""
        db, home, stack_id = self.db, self.run.workspace.home, self.stack_id
        request |= {"stack": stack_id, "flag": self.name, "bucket": self.bucket, "revision": self.revision}
        about = {"command": command, "trigger": self.trigger, "who": self.who, "why": self.why, "request": request}
        try:
            with self.store.publishing(home) as published:
                if self.revision is not None:
                    flag_revisions.require(self.store, self.name, self.revision, RunRow(**about))
                stores = [self.store, *self._others(wide)]
                before, held = [store.values() for store in stores], self._pins()
                yield
                run = runs.add(db, **about, python="", status="done", started=(time := now()), finished=time)
                for store, values in zip(stores, before, strict=True):
                    list(store.judge_pins())  # a feature's pin bears on those of the variants that need it
                    self._record(run, store, values)
                wanted = safety_pins.with_own_flags(db)
                published += [store for store in stores if store.stack_id in wanted]
        except OSError as error:
            kept = f"the {command} is recorded, but" if self.flips else "nothing changed, since"
            raise Unfinished(f"{kept} the flags file can't be written: {error.strerror}") from None
        for one in {store.stack_id for store in published}:
            export.keep_reasons(db, home, one)
        for line in filter(None, (export.shadow(home, stack_id), *self._news(held))):
            self.run.progress.say(line)

    def _pins(self) -> list[PinRow]:
        return [row for row in self.store.pins() if row.flag == self.name]

    def _others(self, wide: bool) -> list[FlagStore]:
        db, own = self.db, self.stack_id
        checked = safety_pins.with_own_flags(db) - {own}
        found = [one for one in safety_pins.stacks_of(db, safety_pins.model(db, own)) if one in checked]
        return [FlagStore(db, one) for one in found if wide or candidate_overlay.plain_id(one) == own]

    def _news(self, before: Sequence[PinRow]) -> Iterator[str]:
        """What reaches beyond this stack, beats a pin on it, or has taken away someone else's."""
        after = self._pins()
        for row in before:
            if row not in after and row.who != self.who:
                yield f"This lifted the pin to {word(row.value)} that {row.who} made: {row.why}"
        now_held = [row for row in after if not self.store.is_own(row)]
        for row in now_held:
            where = f" in {row.bucket}" if row.bucket else ""
            yield (
                f"A safety pin holds {self.name} at {word(row.value)}{where} {pinning.reach(row)}. "
                "It beats any other pin, until it is unpinned."
            )
        if not now_held and (lifted := [row for row in before if not self.store.is_own(row)]):
            yield f"The safety pin of {self.name} is lifted {pinning.reach(lifted[0])}."

    def _record(self, run: RunRow, store: FlagStore, before: Mapping[str, file.FlagValue]) -> None:
        after, bucket = store.values(), self.bucket
        value = after.pop(self.name, {} if isinstance(self.subject, OpInfo) else False)
        changes = {self.name: pinning.changes(before.get(self.name), value)}
        if store is self.store and not changes[self.name]:  # an action that changes no value is still history
            buckets: list[str | None] = [*value] if isinstance(value, dict) and value and not bucket else [bucket]
            changes[self.name] = {one: (pinning.value_at(value, one),) * 2 for one in buckets}
        changes |= {name: pinning.changes(before.get(name), other) for name, other in after.items()}
        for name, changed in changes.items():
            reason = self.why if name == self.name else f"by the {run.command} of {self.name}: {self.why}"
            for one, (old, new) in changed.items():
                flip = store.note(run.id, name, one, old, new, reason, action=run.command, who=self.who)
                if store is self.store:
                    self.flips.append(flip)


def _made(flip: FlipRow, row: PinRow) -> bool:
    is_its_action = (flip.action, flip.who, flip.reason) == ("pin", row.who, row.why)
    return is_its_action and graphs.holds(row.bucket, flip.bucket or "")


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
