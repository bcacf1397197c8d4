"""Finding the stacks that an interpreter has on this machine, and what each of them holds."""

import re
from collections.abc import Sequence

from kernelgate.protocol import ModuleTask, Task
from kernelgate.service.config import variables
from kernelgate.service.core.errors import BadInput, Unfinished
from kernelgate.service.core.records import Catalogue
from kernelgate.service.core.report import Report
from kernelgate.service.execution.host import Machine
from kernelgate.service.execution.stacks.runtime import SURVEY_SECONDS, Runtime, findings
from kernelgate.service.fleet import shipping
from kernelgate.service.pipeline import checked_code
from kernelgate.service.pipeline.target import Target
from kernelgate.service.store import stacks
from kernelgate.service.store.schema import now
from kernelgate.service.workspace import Workspace
from kernelgate.status import Status


def targets(machine: Machine, runtime: Runtime, asked: Sequence[str] = ()) -> list[Target]:
    """Each GPU stack that torch can use, or else the CPU's. `asked` names features beyond the watchlist's."""
    found = [Target(machine, stack, runtime, machine.run.report) for stack in machine.stacks_of(runtime)]
    gpus, cpu = [target for target in found if target.stack.gpu], found[-1]
    for target in gpus:
        if look(target, asked).unusable:
            machine.run.report.skip(target.stack.description["gpu"], target.unusable)
    if cpu.unusable:  # a node's GPU stack has no CPU stack to fall back on
        raise Unfinished(cpu.unusable)
    return [record(target) for target in [gpu for gpu in gpus if not gpu.unusable] or [look(cpu, asked)]]


def counterpart(target: Target, runtime: Runtime, asked: Sequence[str] = ()) -> Target:
    """The stack that another interpreter has on the same device. It has a report of its own, and isn't recorded."""
    stack = next(stack for stack in target.machine.stacks_of(runtime) if stack.gpu == target.stack.gpu)
    return look(Target(target.machine, stack, runtime, Report()), asked, like=target)


def look(target: Target, asked: Sequence[str], like: Target | None = None, modules: Sequence[str] = ()) -> Target:
    """`like` is a stack whose checks have shown which files these ops load. `modules` go beyond the watchlist's."""
    machine = target.machine
    earlier = checked_code.stored(machine.workspace.db, like.stack.id) if like else {}
    earlier |= checked_code.stored(machine.workspace.db, target.stack.id)
    target.modules = list(dict.fromkeys((*machine.loaded.watchlist.ops, *modules)))
    while True:
        tasks: list[Task] = [
            # Ops come first, since they mustn't see the probes' helpers.
            *(ModuleTask(kind="module", module=module) for module in target.modules),
            {"kind": "libraries", "description": target.stack.description, "expected": target.runtime.expected},
            {"kind": "catalogue", "features": machine.features(), "asked": list(asked), "earlier": earlier},
        ]
        *imports, libraries, catalogue = (
            result for _, result in target.execute("Looking at the stack", tasks, seconds=SURVEY_SECONDS, probing=True)
        )
        target.libraries, target.unusable = libraries.found.get("libraries", {}), libraries.reason
        if target.unusable and target.stack.gpu:
            return target
        failed = {m: result for m, result in zip(target.modules, imports, strict=True) if result.status != Status.DONE}
        if not failed:
            break
        # Look again without them, since a module that failed halfway may have left half an op behind.
        target.modules = [module for module in target.modules if module not in failed]
        target.unimportable |= failed
    found = findings(catalogue, "the stack's features and ops")["catalogue"]
    target.catalogue = Catalogue.model_validate(found)
    target.code = checked_code.CheckedCode(target.catalogue.ops, found["ops"])
    return target


def record(target: Target) -> Target:
    stack, report = target.stack, target.report
    for module, result in target.unimportable.items():
        if result.status == Status.UNKNOWN:
            report.skip(f"the ops in {module}", result.reason)
        else:
            report.error(f"{module} can't be imported: {result.reason}", module=module, output=result.output)
    for problem in target.catalogue.problems:
        report.error(problem)

    label = target.runtime.label if target.runtime.changed else None
    row = stacks.find(target.workspace.db, stack.id) or stacks.add(target.workspace.db, stack, {}, label)
    if row.candidate and not target.runtime.base and (names := _withheld_and_read(target.workspace)):
        target.evidence.retire()
        target.run.progress.say(f"As a candidate, this stack didn't get {', '.join(names)}, so it is checked again")
    loaded = target.libraries.get("loaded", row.loaded)
    changed = sorted(name for name in row.loaded if row.loaded[name] != loaded.get(name, row.loaded[name]))
    changes = ", ".join(f"{name} {row.loaded[name]} → {loaded[name]}" for name in changed)
    # Another watchlist may share this state folder, so what isn't in this one is kept.
    known = Catalogue.model_validate(row.catalogue)
    were = {op.name: op.from_packages() for op in known.ops}
    for op in target.catalogue.ops:
        for variant, _ in were.get(op.name, {}).items() - op.from_packages().items():
            target.evidence.retire_variant(op.name, variant)
    row.catalogue = Catalogue(
        features=list({feature.name: feature for feature in (*known.features, *target.catalogue.features)}.values()),
        ops=list({op.name: op for op in (*known.ops, *target.catalogue.ops)}.values()),
        installed=known.installed if target.runtime.base else target.runtime.environment.by_role(),
        benchmarks=target.catalogue.benchmarks,
    ).model_dump() | target.code.written_in(row.catalogue)
    row.loaded, row.last_seen, row.candidate = row.loaded | loaded, now(), label and row.candidate
    if changed:
        target.evidence.retire()
        for flag in target.flags.all():
            target.set_flag(flag._replace(value=type(flag.value)()), f"other libraries load now ({changes})")
        target.flags.publish(target.workspace.home)
        target.run.progress.say(f"Other libraries load now ({changes}), so this stack's evidence is retired")
    target.workspace.db.commit()
    entry = {"id": stack.id, "description": stack.description, "candidate": label, "loaded": loaded}
    report.stacks.append(entry | {"mismatches": target.libraries.get("mismatches", [])})
    return target


def _withheld_and_read(workspace: Workspace) -> list[str]:
    """The environment variables that a candidate doesn't get, and that the watchlist's own source names."""
    pass_env = workspace.watchlist.pass_env
    withheld = variables.for_stack(pass_env).keys() - variables.for_stack(pass_env, candidate=True).keys()
    try:
        files = shipping.Sources(workspace.loaded, workspace.home).files.values()
    except BadInput:  # too much to read
        return ["every variable"]
    quoted = {word.decode() for content in files for word in re.findall(rb"""["'](\w+)["']""", content)}
    return sorted(withheld & quoted)
