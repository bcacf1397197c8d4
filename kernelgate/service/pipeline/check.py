"""The loop: poll → look inside → probe → trial → rerun → flip, and then the same for each newer release.

Stored evidence is reused.
"""

import contextlib
from collections.abc import Iterator, Sequence

from kernelgate.flags import paths
from kernelgate.service.core.records import Subject
from kernelgate.service.execution import installed_cuda
from kernelgate.service.execution.host import Host, Machine
from kernelgate.service.execution.stacks.runtime import Environment
from kernelgate.service.pipeline import inspection, probing, pruning, stack_benchmarks, survey
from kernelgate.service.pipeline.poll import poll
from kernelgate.service.pipeline.target import Target
from kernelgate.service.pipeline.trialling import Trials
from kernelgate.service.pipeline.upgrades import newest, unrun
from kernelgate.service.store import format_guard, renewal
from kernelgate.service.store.flags import Flag


def check(
    host: Host,
    op_names: Sequence[str] = (),
    *,
    again: bool = False,
    full: bool = False,
    polled: Sequence[str] | None = None,
    tried: Sequence[str] | None = None,
    retry: Sequence[str] = (),
) -> None:
    """`polled` and `tried` name sources, and by default all. Those in `retry` needn't wait a day after a failure."""

    def on_stacks(machine: Machine) -> Environment:
        targets = survey.targets(machine, machine.runtime)
        for target in targets:
            with machine.claim(target.stack.id):
                _gather(target, op_names, again=again)
        if not machine.workspace.options.specs:
            newest.try_each(targets, op_names, again=again, full=full, only=tried, retry=retry)
            if not op_names:
                unrun.scan_each(targets)
        return machine.installed.environment

    with host.run.recorded("check"):
        installed_cuda.follow_here(host)
        polled = polled and [name for name in polled if name in host.workspace.watchlist.sources]
        if polled is None or polled:
            poll(host.run, polled or (), offline=host.workspace.options.offline)
        inspection.look_inside(host.run, offline=host.workspace.options.offline)
        installed_cuda.follow(host.workspace, host.each(on_stacks))  # a fleet's is known only now
        pruning.prune(host.workspace)


def _gather(target: Target, op_names: Sequence[str], *, again: bool) -> None:
    format_guard.refuse(paths.flags_file(target.workspace.home, target.stack.id))
    ops, features = target.ops(op_names), target.features(op_names)
    benchmarks = stack_benchmarks.chosen(target, op_names)

    with _anew(target, features) if again else contextlib.nullcontext():
        probing.ask(target, probing.unanswered(target, features))
    probing.flip(target, features)

    for op in target.named_ops(op_names):
        if why := op.unverifiable:
            target.report.skip(op.name, f"it runs its baseline, as its source can't be fingerprinted: {why}")
            target.set_flag(Flag.of_op(op, {}), f"its source can't be fingerprinted: {why}")
    target.workspace.db.commit()  # or a pin would wait for the first trial

    trials = Trials(target, ops)
    with _anew(target, ops) if again else contextlib.nullcontext():
        trials.settle()
    trials.flip()

    with _anew(target, benchmarks) if again else contextlib.nullcontext():
        stack_benchmarks.track(target, benchmarks)
    target.workspace.db.commit()


@contextlib.contextmanager
def _anew(target: Target, subjects: Sequence[Subject]) -> Iterator[None]:
    """Inside, there is no evidence yet on these. What is gathered replaces the old in the commit that flips flags."""
    with renewal.renewing(target.workspace.db, target.stack.id, subjects) as kept:
        yield
    for name in kept:
        target.report.skip(f"fresh evidence on {name}", "some of it couldn't be gathered, so the old stands")
