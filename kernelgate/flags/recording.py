"""KERNELGATE_RECORD=1: counting the calls that got the baseline, for the next `check`.

There is no thread, so that a program can still fork. The calls themselves write the file: whenever a count has doubled
and otherwise now and then, so that a process that is killed, or leaves by os._exit, has left most of what it saw.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from kernelgate.flags import autocast, buckets, call_text, lookup, record_file
from kernelgate.flags.call_text import Unrecordable
from kernelgate.flags.known_ops import KnownOp

R = TypeVar("R")

MOST_BUCKETS, MOST_SHAPES = 256, 16  # for an op, and for a bucket
_EVERY = 5.0  # seconds
_FREE_WRITES, _SHARE = 256, 0.01  # after so many writes, the rest may take this share of the program's time


class _Tally:
    __slots__ = ("calls", "elements", "saved", "taken")

    def __init__(self, elements: int) -> None:
        self.elements = elements
        self.calls = self.saved = self.taken = 0  # made; in the file; in files that a check has taken


_Bucket = dict[tuple[str, str], _Tally]  # by call and problem


class _Recorder:
    def __init__(self) -> None:
        self._ops: dict[str, dict[tuple[str, str], _Bucket]] = {}  # by op, then by device and bucket
        self.start()

    def start(self) -> None:
        """Again in a forked child, whose memo holds the parent's tallies."""
        self._lock, self._adding = threading.Lock(), threading.RLock()
        self._path: Path | None = None
        self._writes, self._soonest, self._due = 0, 0.0, 0.0
        for _, tally in self._tallies():
            tally.calls = tally.saved = tally.taken = 0

    def counting(self, function: Callable[..., R], tally: _Tally) -> Callable[..., R]:
        def count() -> None:
            tally.calls += 1
            if tally.calls >= 2 * tally.saved:
                self._due = self._soonest
            if monotonic() >= self._due:
                self.save(wait=0)

        def counted(*args: Any, **kwargs: Any) -> R:
            count()
            return function(*args, **kwargs)

        def uncounted() -> Callable[..., R]:
            count()
            return function

        counted.stands_for = uncounted  # type: ignore[attr-defined]  # for `Op.serving`
        return counted

    def tally(self, op: KnownOp, device: str, bucket: str, call: str, problem: str) -> _Tally:
        elements = call_text.elements(call) if call else sys.maxsize
        with self._adding:
            known = self._ops.setdefault(op.name, {})
            if (device, bucket) not in known and len(known) >= MOST_BUCKETS:
                by_calls = sorted(known, key=lambda key: sum(tally.calls for tally in known[key].values()))
                for rare in by_calls[: MOST_BUCKETS // 2]:
                    del known[rare]
                op.memo.clear()
            shapes = known.setdefault((device, bucket), {})
            # A much smaller call always finds room, since that is where a variant is likeliest to lose.
            is_full = len(shapes) >= MOST_SHAPES and 2 * elements >= min(tally.elements for tally in shapes.values())
            if call and is_full and (call, problem) not in shapes:
                call = ""
            return shapes.setdefault((call, problem), _Tally(elements))

    def save(self, wait: float = 5) -> None:
        lock = self._lock
        if not lock.acquire(timeout=wait):
            return
        start, failure = monotonic(), None
        try:
            self._write()
        except (OSError, RuntimeError) as error:  # RuntimeError: a user with no home folder
            failure = error
        finally:
            self._writes += 1
            end = monotonic()
            pause = (end - start) / _SHARE if self._writes > _FREE_WRITES else 0.0
            self._due = end + max(pause, _EVERY)
            self._soonest = self._due if failure else end + pause
            lock.release()
        if failure:
            lookup.warn(f"KERNELGATE_RECORD: calls can't be recorded: {failure}", topic="record")

    def _write(self) -> None:
        counts = [(key, tally, tally.calls) for key, tally in self._tallies()]
        if all(calls == tally.saved for _, tally, calls in counts):
            return
        if self._path is None:
            self._path = self._first_path()
        elif not self._path.exists():  # a check has taken it
            self._path.parent.mkdir(0o770, parents=True, exist_ok=True)
            for _, tally, _ in counts:
                tally.taken = tally.saved
        entries = (record_file.Entry(*key, calls - tally.taken) for key, tally, calls in counts if calls > tally.taken)
        record_file.write(self._path, entries)
        for _, tally, calls in counts:
            tally.saved = calls

    def _first_path(self) -> Path:
        path = record_file.new_path(".json")
        if util := sys.modules.get("multiprocessing.util"):  # its workers run no atexit function
            util.Finalize(None, self.save, exitpriority=0)
        return path

    def _tallies(self) -> list[tuple[tuple[str, str, str, str, str], _Tally]]:
        """Through copies, since another thread may be adding one."""
        return [
            ((op, *where, *what), tally)
            for op, known in self._ops.copy().items()
            for where, shapes in known.copy().items()
            for what, tally in shapes.copy().items()
        ]


_recorder = _Recorder()
atexit.register(_recorder.save)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recorder.start)


def save() -> None:
    """For a process that is about to be killed."""
    _recorder.save()


def counted(torch: Any, op: KnownOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """The op's baseline, counting each call as one like this."""
    try:
        facts, device = op.describe(args, kwargs)
        # The casts are a guess from the op's other buckets, which the check of this one will test.
        for plan in autocast.plans(torch, op, device, args, kwargs)[-1:]:
            args, kwargs = autocast.stand_ins(torch, op, plan, args, kwargs)
            with autocast.off(torch, plan):
                facts, device = op.describe(args, kwargs)
        bucket, call, problem = buckets.label(facts), "", ""
        try:
            arguments = op.named(args, kwargs)
            call = call_text.write(torch, arguments, device)
            _require_repeatable(torch, op, arguments, facts)
        except Unrecordable as why:
            # Only a bucket whose arguments could all be written is known to hold no data.
            bucket, call, problem = bucket if call else "", "", str(why)
        if not record_file.is_short_text(bucket):
            bucket, call, problem = "", "", "its bucket has too long or too odd a name"
        tally = _recorder.tally(op, "" if device is None else device.type, bucket, call, problem)
    except Exception:  # choosing has already warned of a bucket function that raises
        return op.baseline
    return _recorder.counting(op.baseline, tally)


def _require_repeatable(torch: Any, op: KnownOp, arguments: dict[str, Any], facts: buckets.Facts) -> None:
    if modes := facts[-1]:
        raise Unrecordable(f"it is made under {modes[0]}, and trials aren't")

    def extents(value: Any) -> list[tuple[int, int]]:
        found = []
        for leaf in torch.utils._pytree.tree_leaves(value):
            if isinstance(leaf, torch.Tensor) and leaf.numel():
                span = 1 + sum((size - 1) * step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
                found.append((leaf.data_ptr(), leaf.data_ptr() + span * leaf.element_size()))
        return found

    # Arguments that are only read may share memory: rebuilt apart, they make the same call.
    for name in op.written:
        for start, end in extents(arguments.get(name)):
            if sum(start < last and first < end for first, last in extents(list(arguments.values()))) > 1:
                raise Unrecordable(f"it writes to {name}, which shares memory with another argument")
