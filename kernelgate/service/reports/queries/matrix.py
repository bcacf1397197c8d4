"""The two matrices: feature × stack, which was run, and feature × architecture × release, which was only compiled."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from sqlalchemy import func, orm, select

from kernelgate.service.reports.queries import paging
from kernelgate.service.reports.queries.probes import Answer
from kernelgate.service.store.schema import CompileRow, ProbeRow
from kernelgate.status import Status

Column = TypeVar("Column")
Answers = Mapping[str, Mapping[str, Answer]]  # by stack and feature, as `probes.current` gives them
_RELEASES = select(CompileRow.toolchain, CompileRow.release).where(CompileRow.status != Status.UNKNOWN).distinct()


class Cell(NamedTuple):
    id: int  # of the evidence
    status: str
    reason: str


class Build(NamedTuple):
    release: str
    arch: str


@dataclass(frozen=True)
class Filter:
    text: str = ""
    family: str = ""
    status: str = ""
    differing: bool = False

    def admits(self, feature: str, statuses: Collection[str]) -> bool:
        return (
            (not self.status or self.status in statuses)
            and (not self.differing or len(statuses) > 1)
            and self._names(feature)
        )

    def columns(self, answers: Answers) -> list[str]:
        """The stacks that are worth a column, so that one crash among hundreds of stacks is found at once."""
        if not self.differing:
            return [stack for stack, found in answers.items() if self._has_status(found)]
        rows = [name for name, statuses in statuses_of(answers).items() if self.admits(name, statuses)]
        alike = defaultdict(list)
        for stack, found in answers.items():
            alike[tuple(name in found and found[name].status for name in rows)].append(stack)
        firsts = {stacks[0] for stacks in alike.values()}
        return sorted(answers, key=lambda stack: stack not in firsts)  # so that the first page shows the differences

    def _has_status(self, answers: Mapping[str, Answer]) -> bool:
        return not self.status or any(one.status == self.status and self._names(name) for name, one in answers.items())

    def _names(self, feature: str) -> bool:
        words = self.text.lower().split()
        return self.family in ("", family_of(feature)) and all(word in feature.lower() for word in words)


@dataclass
class Matrix(Generic[Column]):
    columns: Sequence[Column]
    rows: dict[str, dict[Column, Cell]]
    statuses: dict[str, set[str]]  # that each feature is filtered by, which may be more than this page's

    @property
    def families(self) -> list[str]:
        return sorted(set(map(family_of, self.rows)))

    def grouped(self, chosen: Filter) -> dict[str, list[str]]:
        admitted = (name for name, statuses in self.statuses.items() if chosen.admits(name, statuses))
        ordered = sorted(admitted, key=lambda name: (family_of(name), natural(name)))
        return {family: list(names) for family, names in groupby(ordered, family_of)}


def family_of(feature: str) -> str:
    return feature.partition(".")[0]


def statuses_of(answers: Answers) -> dict[str, set[str]]:
    found = defaultdict(set)
    for of_stack in answers.values():
        for name, answer in of_stack.items():
            found[name].add(answer.status)
    return found


def probed(db: orm.Session, answers: Answers, stack_ids: Sequence[str], chosen: Filter) -> Matrix[str]:
    """These stacks' columns. Differences are looked for among all the answers, whichever page they are on."""
    # Only the first stack's reasons are shown.
    ids = [answer.id for stack in stack_ids[:1] for answer in answers[stack].values()]
    reasons = {
        row.id: row.reason for row in db.execute(select(ProbeRow.id, ProbeRow.reason).where(ProbeRow.id.in_(ids)))
    }
    statuses = statuses_of(answers if chosen.differing else {stack: answers[stack] for stack in stack_ids})
    rows: dict[str, dict[str, Cell]] = {name: {} for name in statuses}
    for stack in stack_ids:
        for name, answer in answers[stack].items():
            rows[name][stack] = Cell(answer.id, answer.status, reasons.get(answer.id, ""))
    return Matrix(stack_ids, rows, statuses)


def toolchains(db: orm.Session) -> dict[str, list[str]]:
    """The releases that each has answers for, newest first."""
    found: dict[str, list[str]] = {}
    for toolchain, release in sorted(db.execute(_RELEASES), key=lambda row: natural(row.release), reverse=True):
        found.setdefault(toolchain, []).append(release)
    return dict(sorted(found.items()))


def architectures(db: orm.Session) -> list[str]:
    return sorted(db.scalars(select(CompileRow.arch).distinct()), key=natural)


def compiled(db: orm.Session, toolchain: str, releases: Sequence[str], arch: str = "") -> Matrix[Build]:
    latest = (
        paging.matching(select(func.max(CompileRow.id)).select_from(CompileRow), arch=arch or None)
        .where(CompileRow.toolchain == toolchain, CompileRow.release.in_(releases), CompileRow.status != Status.UNKNOWN)
        .group_by(CompileRow.name, CompileRow.release, CompileRow.arch)
    )
    query = select(CompileRow.name, CompileRow.release, CompileRow.arch, CompileRow.id, CompileRow.status)
    rows: dict[str, dict[Build, Cell]] = {}
    for name, release, arch, *found in db.execute(
        query.add_columns(CompileRow.reason).where(CompileRow.id.in_(latest))
    ):
        rows.setdefault(name, {})[Build(release, arch)] = Cell(*found)
    statuses = {name: {cell.status for cell in cells.values()} for name, cells in rows.items()}
    return Matrix(_builds(rows.values(), releases), rows, statuses)


def _builds(rows: Iterable[Mapping[Build, Cell]], releases: Sequence[str]) -> list[Build]:
    builds = {build for cells in rows for build in cells}
    return sorted(builds, key=lambda build: (releases.index(build.release), natural(build.arch)))


def natural(name: str) -> str:
    """A key that puts size_8 before size_16."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
