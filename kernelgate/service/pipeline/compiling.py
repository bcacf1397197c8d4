"""Probes that are compiled and not run: feature × architecture × release, with no GPU and no torch."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

from packaging.version import InvalidVersion, Version

from kernelgate.protocol import AnyTask, CompilableFound, CompilableTask, CompileTask, ToolchainFound
from kernelgate.service.config import watchlist
from kernelgate.service.core.errors import BadInput, require_features
from kernelgate.service.core.records import Result
from kernelgate.service.core.report import Entry
from kernelgate.service.execution.executors import Answers, Job
from kernelgate.service.execution.host import Host, Machine
from kernelgate.service.execution.stacks.runtime import SURVEY_SECONDS, Runtime, findings
from kernelgate.service.run import Run
from kernelgate.service.store import compiles, database
from kernelgate.service.store.schema import CompileRow
from kernelgate.service.upstream import specs
from kernelgate.service.workspace import Workspace
from kernelgate.status import Status

LABEL = "compiled, not run"
# Each toolchain, and the package that brings it.
TOOLCHAINS = {"triton": "triton", "nvrtc": "nvidia-cuda-nvrtc"}


def toolchains_of(packages: Collection[str]) -> list[str]:
    """Those that a change of these packages bears on."""
    starts = {"triton": ("triton", "pytorch-triton"), "nvrtc": ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime")}
    return [name for name, start in starts.items() if any(p.partition("-cu1")[0] in start for p in packages)]


def architectures(given: Sequence[str]) -> list[str]:
    try:
        return list(dict.fromkeys(watchlist.architecture(part) for text in given for part in text.split(",")))
    except ValueError as error:
        raise BadInput(f"--arch: {error}") from None


def probe(host: Host, names: Sequence[str], archs: Sequence[str]) -> list[Entry]:
    """`probe --arch`. A package that `--with` names more than once gives a candidate for each of its releases."""
    rows: dict[tuple[Any, ...], Entry] = {}
    columns = specs.columns(host.workspace.options.specs)

    def on(machine: Machine) -> list[Entry]:
        found = []
        for column in columns:
            with machine.candidates.over(machine.installed, column) as runtime:
                found += ask(machine, runtime, names, archs, again=True)
        return found

    with host.run.recorded("probe"):
        known = {_cell(row): row["status"] for row in stored(host.workspace, (), archs)}
        for row in (row for found in host.each(on) for row in found):
            rows.setdefault(_cell(row), row)
        host.run.report.probes += [
            row for cell, row in rows.items() if row["status"] not in (known.get(cell), Status.UNKNOWN)
        ]
    return list(rows.values())


def ask(
    machine: Machine,
    runtime: Runtime,
    names: Sequence[str],
    archs: Sequence[str],
    toolchains: Collection[str] = TOOLCHAINS,
    *,
    again: bool = False,
) -> list[Entry]:
    """With no names, every watched feature that has something to compile."""
    helpers: list[str] = []

    def execute(tasks: Sequence[AnyTask], seconds: float) -> Answers[AnyTask]:
        path, no_gpu = machine.workspace.module_path, {"CUDA_VISIBLE_DEVICES": ""}
        return runtime.run(Job(tasks, None, seconds, path=path, helpers=helpers, variables=no_gpu))

    if "nvrtc" in toolchains and not (names and all(name.startswith("triton.") for name in names)):
        helpers += machine.probe_dependencies(runtime)
    survey = CompilableTask(
        kind="compilable",
        features=machine.features(),
        asked=list(names),
        toolchains=list(toolchains),
        archs=list(archs),
        expected=runtime.expected,
    )
    [(_, result)] = execute([survey], SURVEY_SECONDS)
    found = findings(result, "the toolchains")
    named = _named([(feature["name"], feature["toolchain"]) for feature in found["compilable"]], names, toolchains)
    features = [feature for feature in found["compilable"] if feature["name"] in named]

    answers: dict[tuple[str, str], Entry] = {}
    # Several stacks of a fleet may have one compiler, and those that come later find its answers stored.
    with machine.claim(*(f"{name} {toolchain['release']}" for name, toolchain in found["toolchains"].items())):
        tasks = []
        for feature, arch in ((feature, arch) for feature in features for arch in archs):
            name, toolchain = feature["name"], found["toolchains"].get(feature["toolchain"] or "")
            if toolchain is None:
                answers[name, arch] = _unanswered(feature, arch)
            elif not again and (row := _stored(machine.workspace, feature, arch, toolchain)):
                answers[name, arch] = entry(row)
            else:
                source, expected = feature["compile"], runtime.expected
                tasks.append(CompileTask(kind="compile", feature=name, arch=arch, compile=source, expected=expected))
        if tasks:
            machine.run.progress.begin(f"Compiling ({runtime.label})" if runtime.label else "Compiling", len(tasks))
        by_name = {feature["name"]: feature for feature in features}
        for task, result in execute(tasks, machine.workspace.watchlist.limits.job_seconds):
            feature = by_name[task["feature"]]
            row = _add(machine.run, feature, task["arch"], found["toolchains"][feature["toolchain"] or ""], result)
            answers[row.name, row.arch] = entry(row) | {"output": result.output}
            machine.run.progress.advance()
    return [answers[feature["name"], arch] for feature in features for arch in archs]


def stored(workspace: Workspace, names: Sequence[str], archs: Sequence[str]) -> list[Entry]:
    """The `matrix` command: the latest answer in each cell."""
    rows = compiles.answers(workspace.db, {})
    cells = {(row.name, row.arch, row.toolchain, row.release): row for row in rows}
    wanted = _named([(name, toolchain) for name, _, toolchain, _ in cells], names, TOOLCHAINS) if cells else set()
    chosen = [row for row in cells.values() if row.name in wanted and (not archs or row.arch in archs)]
    return [entry(row) for row in sorted(chosen, key=lambda row: (row.toolchain, row.name, _order(row.release)))]


def entry(row: CompileRow) -> Entry:
    fields = {name: getattr(row, name) for name in ("arch", "status", "reason", "toolchain", "release", "loaded")}
    return {"feature": row.name, **fields, "label": LABEL}


def _cell(row: Entry) -> tuple[Any, ...]:
    return row["feature"], row["arch"], row["release"]


def _named(features: Sequence[tuple[str, str | None]], names: Sequence[str], toolchains: Collection[str]) -> set[str]:
    """Of these features, each with its toolchain, those that are named outright or match a pattern."""
    require_features(names, [feature for feature, _ in features])
    return {
        feature
        for feature, toolchain in features
        if feature in names or (toolchain in toolchains and any(fnmatchcase(feature, name) for name in names or ["*"]))
    }


def _unanswered(feature: CompilableFound, arch: str) -> Entry:
    why = "it has nothing to compile, so only a run can show it"
    if package := TOOLCHAINS.get(feature["toolchain"] or ""):
        why = f"{package} isn't installed in this stack, or doesn't load; --with {package} brings it"
    row = CompileRow(name=feature["name"], arch=arch, toolchain=feature["toolchain"], loaded={})
    return entry(row) | {"status": Status.UNKNOWN, "reason": why}


def _key(feature: CompilableFound, arch: str, toolchain: ToolchainFound) -> Entry:
    named = {"name": feature["name"], "version": feature["version"], "toolchain": feature["toolchain"]}
    return named | {"arch": arch, "release": toolchain["release"]}


def _stored(workspace: Workspace, feature: CompilableFound, arch: str, toolchain: ToolchainFound) -> CompileRow | None:
    rows = reversed(compiles.answers(workspace.db, _key(feature, arch, toolchain)))
    return next((row for row in rows if row.loaded == toolchain["loaded"][arch]), None)


def _add(run: Run, feature: CompilableFound, arch: str, toolchain: ToolchainFound, result: Result) -> CompileRow:
    fields = result.model_dump(include={"status", "reason", "output"})
    if result.status in (Status.COMPILES, Status.EMULATED):
        fields["reason"] += f" ({LABEL})"
    row = CompileRow(run_id=run.id, loaded=toolchain["loaded"][arch], **_key(feature, arch, toolchain), **fields)
    database.save(run.workspace.db, row)
    return row


def _order(release: str) -> Version:
    try:
        return Version(release.partition("@")[0])
    except InvalidVersion:
        return Version("0")
