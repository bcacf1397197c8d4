"""What upgrading would gain. Nothing is offered from a release that isn't known to be safe."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from packaging.version import Version

from kernelgate.service.pipeline.upgrades import reasons
from kernelgate.service.pipeline.upgrades.attempt import DEFERRED
from kernelgate.service.reports.queries import scoreboard, verdicts
from kernelgate.service.reports.queries.probes import Answer
from kernelgate.service.reports.queries.upgrades import Upgrade
from kernelgate.service.workspace import Workspace
from kernelgate.status import Status


class Gain(NamedTuple):
    kind: str
    topic: reasons.Topic
    subject: str
    words: str
    upgrade: Upgrade


def of_upgrades(workspace: Workspace, found: Sequence[Upgrade], answers: Mapping[str, Answer]) -> list[Gain]:
    """What was seen in the releases to upgrade to; and then the watched names that are in those not yet run."""
    seen = [
        Gain(Status.COMPILES if reason.compiled else reason.kind, section.topic, reason.subject, reason.details[0], one)
        for one in found
        if one.outcome == "upgrade" and one.verdict
        for section in one.verdict.sections
        if section.topic in reasons.GAINS
        for reason in section.reasons
    ]
    absent = {name for name, answer in answers.items() if answer.status == Status.ABSENT}
    supported = {name for name, answer in answers.items() if answer.status == Status.SUPPORTED}
    return [*seen, *_declared(workspace, found, absent - {gain.subject for gain in seen}, supported)]


def _declared(workspace: Workspace, found: Sequence[Upgrade], absent: set[str], supported: set[str]) -> Iterator[Gain]:
    """Not from a release that drops the name of a feature that works today."""
    unrun = [one for one in found if one.outcome == "untried" or (one.outcome == "unfinished" and _is_put_off(one))]
    watched = scoreboard.rows(workspace) if absent and unrun else []
    drops = [
        (row["package"], row["dropped_in"]) for row in watched if row["dropped_in"] and row["feature"] in supported
    ]
    unrun = [one for one in unrun if not any(_is_from(one.candidate, *drop) for drop in drops)]
    for row in watched:
        first = row["first_release"]
        if row["feature"] in absent and first and first != row["looked_from"] and not row["dropped_in"]:
            words = "Its name is in that release. Nothing has shown yet that it works here."
            having = (one for one in unrun if _is_from(one.candidate, row["package"], first))
            if upgrade := next(having, None):
                yield Gain(Status.DECLARED, "gained", row["feature"], words, upgrade)


def _is_put_off(upgrade: Upgrade) -> bool:
    return upgrade.verdict is not None and upgrade.verdict.status == DEFERRED


def _is_from(candidate: str, package: str | None, first: str) -> bool:
    return any(name == package and version >= Version(first) for name, version in verdicts.releases_in(candidate))
