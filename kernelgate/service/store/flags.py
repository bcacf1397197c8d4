"""One stack's flags: setting them with their history, and publishing them to the flags file."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from sqlalchemy import select
from sqlalchemy.orm import Session

from kernelgate.flags import file, paths, prepared
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.records import FeatureInfo, OpInfo
from kernelgate.service.store.schema import FlagRow, FlipRow, StackRow


class Flag(NamedTuple):
    name: str
    version: str
    value: file.FlagValue
    basis: file.Basis

    @classmethod
    def of_feature(cls, feature: FeatureInfo, on: bool) -> "Flag":
        return cls(feature.name, feature.version, on, file.Basis(packages=feature.packages))

    @classmethod
    def of_op(cls, op: OpInfo, rankings: Mapping[str, list[str]]) -> "Flag":
        fallbacks = {bucket: ranking[1:] for bucket, ranking in rankings.items() if ranking[1:]}
        basis = file.Basis(packages=op.packages, files=op.files, digest=op.digest, fallbacks=fallbacks)
        return cls(op.name, op.version, {bucket: ranking[0] for bucket, ranking in rankings.items()}, basis)


@dataclass
class FlagStore:
    db: Session
    stack_id: str

    def all(self) -> list[Flag]:
        rows = self.db.scalars(select(FlagRow).filter_by(stack_id=self.stack_id).order_by(FlagRow.name))
        return [Flag(row.name, row.version, row.value, cast(file.Basis, row.basis)) for row in rows]

    def choices(self, op: OpInfo) -> dict[str, str]:
        """An op's flag, if it was set for this version. Lookups ignore one that wasn't."""
        row = self.db.get(FlagRow, (self.stack_id, op.name))
        return row.value if row and row.version == op.version else {}

    def set(self, run: int, flag: Flag, reasons: str | Mapping[str, str]) -> list[FlipRow]:
        """Give the flips that this makes. `reasons` is one for all, or one for each bucket."""
        row = self.db.get(FlagRow, (self.stack_id, flag.name))
        old = row.value if row and isinstance(row.value, type(flag.value)) else type(flag.value)()
        changes: list[tuple[str | None, Any, Any]] = [(None, old, flag.value)]
        if isinstance(flag.value, dict) and isinstance(old, dict):
            buckets = sorted(old | flag.value)
            changes = [(bucket, old.get(bucket, BASELINE), flag.value.get(bucket, BASELINE)) for bucket in buckets]
        self.db.merge(FlagRow(stack_id=self.stack_id, **flag._asdict()))
        return [
            self.note(run, flag.name, bucket, was, now, reasons if isinstance(reasons, str) else reasons[bucket or ""])
            for bucket, was, now in changes
            if was != now
        ]

    def note(
        self, run: int, flag: str, bucket: str | None, old: Any, new: Any, reason: str, *, taken_back: bool = False
    ) -> FlipRow:
        flip = FlipRow(
            stack_id=self.stack_id,
            run_id=run,
            flag=flag,
            bucket=bucket,
            old=old,
            new=new,
            reason=reason,
            taken_back=taken_back,
        )
        self.db.add(flip)
        return flip

    def history(self, name: str) -> Sequence[FlipRow]:
        return self.db.scalars(select(FlipRow).filter_by(stack_id=self.stack_id, flag=name).order_by(FlipRow.id)).all()

    def document(self, staged: Sequence[Flag] = ()) -> bytes:
        """The flags file's content, with `staged` laid over what is stored."""
        flags = {flag.name: flag for flag in (*self.all(), *staged)}
        entry = file.StackFlags(
            description=self.db.get_one(StackRow, self.stack_id).description,
            flags={name: flag.value for name, flag in flags.items()},
            basis={name: flag.basis for name, flag in flags.items() if flag.value and any(flag.basis.values())},
        )
        return file.dumps({prepared.plain_id(self.stack_id): entry})

    def publish(self, home: Path) -> None:
        """Commit, then write the file. If the second step is lost, the next run makes it."""
        self.db.commit()
        path, content = paths.flags_file(home, self.stack_id), self.document()
        with contextlib.suppress(OSError):
            if path.read_bytes() == content:
                return
        paths.write_atomically(path, content)
