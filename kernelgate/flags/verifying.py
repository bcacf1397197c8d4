"""KERNELGATE_VERIFY=N: which of a variant's calls are compared with the baseline, and what follows a mismatch.

The comparison itself is a check's, in `trials/live.py`. `verify_file` says what is left for others to read.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelgate.flags import call_text, checkpointing, graphs, lookup, provenance, record_file, source, verify_file
from kernelgate.flags.known_ops import KnownOp
from kernelgate.flags.packages import Installed

_GOLDEN = 0x9E3779B97F4A7C15  # of 2⁶⁴


class Finding(NamedTuple):
    """With neither `skipped` nor `wrong`, the two sides agreed."""

    skipped: str = ""  # why the call couldn't be judged
    wrong: str = ""  # what differed, with none of the program's values
    detail: str = ""  # the same in full, for the program's own eyes
    output: tuple[Any, ...] = ()  # what the variant returned for the program's own tensors, if that is to be used


class _Thread(threading.local):
    aside = False  # it is working on copies, so ops that are called on the way run their baselines
    due = False  # it is in a call that will be compared, which mustn't be blamed for a variant that it calls


class _Tally:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.calls, self.agreed, self.mismatched = itertools.count(), 0, 0
        self.skipped: Counter[str] = Counter()


class _Process:
    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], _Tally] = {}  # by op and variant
        self.start()

    def start(self) -> None:
        """Again in a forked child, whose memos hold the parent's tallies."""
        self.lock = threading.RLock()
        self.path: Path | None = None
        for tally in self.tallies.values():
            tally.restart()


thread, _process = _Thread(), _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _process.start())


def watched(torch: Any, op: KnownOp, name: str, function: Callable[..., Any], every: int) -> Callable[..., Any]:
    """`function`, which runs the variant `name`, with one call in `every` compared."""
    tally, is_compiling = _process.tallies.setdefault((op.name, name), _Tally()), torch.compiler.is_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return (op.baseline if name in op.stopped else function)(*args, **kwargs)
        if thread.aside:
            return op.baseline(*args, **kwargs)
        if name not in op.stopped:
            is_due = not checkpointing.is_recomputing(torch) and (_is_due(next(tally.calls), every) or thread.due)
            if not is_due or graphs.is_capturing():
                return function(*args, **kwargs)
            found: Finding = _live().verify(op, name, function, args, kwargs)
            _note(torch, op, name, tally, found, (args, kwargs))
            if not found.wrong:
                return found.output[0] if found.output else function(*args, **kwargs)
        if not op.stopped[name].is_pending():
            return op.baseline(*args, **kwargs)
        _live().run_for_what_it_saves(op, function, args, kwargs)
        with checkpointing.unhooked(torch):
            return op.baseline(*args, **kwargs)

    return call


def rehearse(
    torch: Any, op: KnownOp, name: str, prepare: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Nothing can be compared in a capture. So a variant that runs only there is, on the eager call that warms up.

    Its result is dropped, which only a call that writes nothing and records no gradients allows.
    """
    if not (op.written or torch.is_grad_enabled() or thread.aside or name in op.stopped or graphs.is_capturing()):
        with marked("due"):
            prepare(args, kwargs)(*args, **kwargs)


@contextlib.contextmanager
def marked(state: str) -> Iterator[None]:
    """Sets `thread.aside` or `thread.due`."""
    before = getattr(thread, state)
    setattr(thread, state, True)
    try:
        yield
    finally:
        setattr(thread, state, before)


def _live() -> Any:
    """Loaded by name, and only in a program that has torch: the service imports this package, and never torch."""
    return importlib.import_module("kernelgate.trials.live")


def _is_due(count: int, every: int) -> bool:
    """The first call, and one in each later run of `every`. Its place moves, or it might always be the same layer's."""
    run, place = divmod(count, every)
    return place == (run * _GOLDEN % 2**64 * every) >> 64


def _note(torch: Any, op: KnownOp, name: str, tally: _Tally, found: Finding, arguments: tuple[Any, Any]) -> None:
    failure, is_news = None, False
    with _process.lock:
        if found.wrong:
            tally.mismatched += 1
            if is_news := name not in op.stopped:
                op.stopped[name] = checkpointing.Handover(torch)
                lookup.forget()
        elif found.skipped:
            tally.skipped[found.skipped] += 1
        else:
            tally.agreed += 1
        try:
            if is_news:
                mismatch = _mismatch(torch, op, name, found.wrong, *arguments)
                verify_file.write_mismatch(record_file.new_path(verify_file.MISMATCH), mismatch)
            _save_tallies()
        except (OSError, RuntimeError) as error:  # RuntimeError: a user with no home folder
            failure = error
    if is_news:
        then = f"It can't be recorded for a check: {failure}" if failure else "The next `kernelgate check` bars it."
        lookup.warn(
            f"KERNELGATE_VERIFY: {op.name}'s variant {name} disagreed with the baseline, which runs in its place from "
            f"now on: {found.detail}. {then}",
            topic=f"verify {op.id} {name}",
        )
    elif failure:
        lookup.warn(f"KERNELGATE_VERIFY: what is compared can't be recorded: {failure}", topic="verify file")
    elif found.skipped and not tally.agreed and tally.skipped.total() == 10:
        why = tally.skipped.most_common(1)[0][0]
        lookup.warn(f"KERNELGATE_VERIFY: {op.name}'s variant {name} goes unverified: {why}", topic=f"verify {op.id}")


def _save_tallies() -> None:
    if _process.path is None or not _process.path.parent.exists():
        _process.path = record_file.new_path(verify_file.TALLIES)
    found = [
        verify_file.Tally(*key, one.agreed, one.mismatched, dict(one.skipped))
        for key, one in _process.tallies.copy().items()
        if one.agreed or one.mismatched or one.skipped
    ]
    verify_file.write_tallies(_process.path, found)


def _mismatch(
    torch: Any, op: KnownOp, name: str, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> verify_file.Mismatch:
    device, call = op.describe(args, kwargs)[1], ""
    with contextlib.suppress(call_text.Unrecordable):
        call = call_text.write(torch, op.named(args, kwargs), device)
    code = {origin.reading.hash for origin in provenance.origins[op.name].modules}
    for stack in lookup.stacks_at(device)[0]:
        if not stack.changed(op.name):  # only a check knows the rest of an op's files
            files = source.locate_all(stack.version(op.name)[1].get("files", []))
            code.update(provenance.hashes(op.name, files).values())
    installed = Installed()
    packages = {package: installed.version(package) for package in (*op.spec.packages, *op.variants[name].packages)}
    if release := op.variants[name].from_package:
        package, _, packages[package] = release.partition("==")
    reason = "".join(filter(str.isprintable, reason))[: call_text.LONGEST]
    return verify_file.Mismatch(op.name, name, call, reason, sorted(code - {source.UNKNOWN}), packages)
