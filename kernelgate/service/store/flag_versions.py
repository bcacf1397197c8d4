"""A flag for one version of a feature or op, and the rules for keeping an op's earlier versions."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from kernelgate.flags import file, graphs
from kernelgate.flags.overrides import BASELINE
from kernelgate.protocol import ModelFound
from kernelgate.service.core.records import FeatureInfo, OpInfo
from kernelgate.service.store.schema import CheckRow, FlagRow, Json, TimingRow
from kernelgate.status import FAILURES, Status

MOST_EARLIER = 7


class Flag(NamedTuple):
    name: str
    version: str
    value: file.FlagValue
    basis: file.Basis

    @classmethod
    def of_feature(cls, feature: FeatureInfo, on: bool) -> "Flag":
        return cls(feature.name, feature.version, on, file.Basis(packages=feature.packages))

    @classmethod
    def of_op(
        cls,
        op: OpInfo,
        rankings: Mapping[str, list[str]],
        failed: Collection[str] = (),
        *,
        limits: Mapping[str, Mapping[str, int]] | None = None,
        first_order: Collection[str] = (),
        autocast: Mapping[str, dict[str, list[str]]] | None = None,
    ) -> "Flag":
        basis = file.Basis(packages=op.packages, files=op.files, digest=op.digest)
        if barred := [variant.name for variant in op.variants if variant.name in failed]:
            basis["failed"] = barred
        if capped := {bucket: dict(most) for bucket, most in (limits or {}).items() if most}:
            basis["limits"] = capped
        if releases := op.from_packages():
            basis["from_packages"] = releases
        if first_order:
            basis["first_order"] = sorted(set(first_order))
        won = set(map(graphs.bucket_of, rankings))
        if served := {bucket: casts for bucket, casts in (autocast or {}).items() if casts and bucket in won}:
            basis["autocast"] = served
        return cls(op.name, op.version, {}, basis).ranked(rankings)

    @classmethod
    def of_model(cls, name: str, model: ModelFound, choices: Mapping[str, str]) -> "Flag":
        basis = file.Basis(packages=model["packages"], files=model["files"], digest=model["digest"])
        version = hashlib.sha256(repr((model["digest"], sorted(model["packages"].items()))).encode()).hexdigest()[:16]
        return cls(name, version, dict(choices), basis)

    @property
    def has_basis(self) -> bool:
        """Whether a lookup has any use for it."""
        bounded = not self.basis.keys().isdisjoint(("failed", "limits", "first_order", "pinned"))
        return bounded or bool(self.value and any(self.basis.values()))

    @property
    def rankings(self) -> dict[str, list[str]]:
        choices, fallbacks = self.value if isinstance(self.value, dict) else {}, self.basis.get("fallbacks", {})
        return {bucket: [choice, *fallbacks.get(bucket, [])] for bucket, choice in choices.items()}

    def ranked(self, rankings: Mapping[str, list[str]]) -> "Flag":
        fallbacks = {bucket: ranking[1:] for bucket, ranking in rankings.items() if ranking[1:]}
        value = {bucket: ranking[0] for bucket, ranking in rankings.items()}
        return self._replace(value=value, basis=self.basis | file.Basis(fallbacks=fallbacks))

    def among(self, allowed: Collection[tuple[str, str]]) -> "Flag":
        """With only these pairs of a bucket and a variant."""
        left = {
            bucket: [name for name in names if name == BASELINE or (graphs.bucket_of(bucket), name) in allowed]
            for bucket, names in self.rankings.items()
        }
        return self.ranked({bucket: names for bucket, names in left.items() if names})


class Standing(NamedTuple):
    """What the evidence that still counts says of one version's variants."""

    right: set[tuple[str, str]]  # each a bucket and a variant
    failed: set[str]

    @classmethod
    def of(cls, db: Session, stack_id: str, flag: Flag) -> "Standing":
        mine = {"stack_id": stack_id, "name": flag.name, "version": flag.version, "retired": False}
        right = db.execute(select(CheckRow.bucket, CheckRow.variant).filter_by(**mine, status=Status.RIGHT).distinct())
        failed = set(flag.basis.get("failed", []))
        for table in (CheckRow, TimingRow):
            failed.update(db.scalars(select(table.variant).filter_by(**mine).where(table.status.in_(FAILURES))))
        return cls({(bucket, variant) for bucket, variant in right if bucket and variant not in failed}, failed)

    def without_failed(self, flag: Flag) -> Flag:
        barred = flag._replace(basis=flag.basis | file.Basis(failed=sorted(self.failed))) if self.failed else flag
        ranked = {(graphs.bucket_of(bucket), name) for bucket, names in flag.rankings.items() for name in names}
        return barred.among({(bucket, name) for bucket, name in ranked if name not in self.failed})

    def upheld(self, flag: Flag) -> Flag:
        """The flag, less the variants that have since failed, or whose evidence was retired."""
        return self.without_failed(flag).among(self.right)


def stored(row: FlagRow) -> list[Flag]:
    """Every version, the latest first."""
    latest = {"version": row.version, "value": row.value, "basis": row.basis}
    return [Flag(row.name, **one) for one in (latest, *(row.earlier or ()))]


def row_of(stack_id: str, latest: Flag, earlier: Sequence[Flag]) -> FlagRow:
    kept: list[Json] = [{"version": one.version, "value": one.value, "basis": one.basis} for one in earlier]
    return FlagRow(stack_id=stack_id, **latest._asdict(), earlier=kept[:MOST_EARLIER])


def replaces(new: Flag, old: Flag) -> bool:
    """Whether a lookup couldn't tell them apart, as when the same source is checked under a stronger rule."""
    if isinstance(new.value, bool) or isinstance(old.value, bool) or new.version == old.version:
        return True
    ours, theirs = new.basis.get("packages", {}), old.basis.get("packages", {})
    same_packages = all(ours[package] == theirs[package] for package in ours.keys() & theirs.keys())
    return same_packages and new.basis.get("digest") == old.basis.get("digest")
