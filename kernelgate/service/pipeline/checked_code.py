"""Ties each result to the code that its process really ran."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgate.flags import source
from kernelgate.protocol import AnyTask, KnownCode, OpFound, Task, runs_op
from kernelgate.service.core.records import OpInfo, Result
from kernelgate.service.store import stacks
from kernelgate.service.store.database import Database
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.status import Status

Json = dict[str, Any]


@dataclass
class _Code:
    op: OpInfo
    hashes: dict[str, str]  # of its files, by name
    written: set[str]  # its logs and caches, which are no part of its version


class CheckedCode:
    """The code of one stack's ops, as its catalogue found it."""

    def __init__(self, ops: Sequence[OpInfo] = (), entries: Sequence[OpFound] = ()) -> None:
        self._ops = {
            op.name: _Code(op, entry.get("hashes", {}), set(entry.get("written", ())))
            for op, entry in zip(ops, entries, strict=True)
        }

    def hashes(self, op: str) -> set[str]:
        return set(self._ops[op].hashes.values()) if op in self._ops else set()

    def expect(self, task: AnyTask) -> AnyTask:
        """Tell a task which code it is to run. It stays the same object, by which callers know it."""
        told: Task = task
        if runs_op(told) and (code := self._ops.get(told["op"])):
            told["hashes"] = code.hashes
        return task

    def accept(self, task: Task, result: Result, evidence: EvidenceStore) -> Result:
        """The result, or `unknown` if it is of other code. Files that a call was the first to load join the op's."""
        if not runs_op(task) or task.pop("hashes", None) is None or result.hashes is None:
            return result
        code = self._ops[task["op"]]
        written = code.written | set(result.written)
        ran = {name: found for name, found in result.hashes.items() if name not in written}
        other = [
            name for name, found in ran.items() if found == source.UNKNOWN or found != code.hashes.get(name, found)
        ]
        if other:
            return Result(status=Status.UNKNOWN, reason=f"{min(other)} changed during this run", foreseen=True)
        hashes = {name: found for name, found in code.hashes.items() if name not in written} | ran
        if (hashes, written) != (code.hashes, code.written):
            code.hashes, code.written = hashes, written
            self._revise(code, evidence)
        return result

    def written_in(self, catalogue: Mapping[str, Any]) -> Json:
        """What a stored catalogue keeps beside its ops."""
        written = catalogue.get("written", {}) | {name: sorted(code.written) for name, code in self._ops.items()}
        kept = {name: files for name, files in written.items() if files}
        return {"written": kept} if kept else {}

    def _revise(self, code: _Code, evidence: EvidenceStore) -> None:
        """The results so far didn't load the new files, so they hold whatever is in them, and none is asked again."""
        op, version = code.op, source.op_version(code.hashes, code.op.packages)
        evidence.refile(op, version)
        op.version, op.digest, op.files = version, source.combined(code.hashes), sorted(code.hashes)
        if row := stacks.find(evidence.db, evidence.stack_id):
            ops = [op.model_dump() if one["name"] == op.name else one for one in row.catalogue.get("ops", [])]
            row.catalogue = row.catalogue | {"ops": ops} | self.written_in(row.catalogue)
        evidence.db.commit()


def stored(db: Database, stack_id: str) -> dict[str, KnownCode]:
    """What earlier runs on a stack learnt of each op's files."""
    catalogue = stacks.catalogue(db, stack_id)
    written = catalogue.get("written", {})
    return {
        op["name"]: {"files": op["files"], "digest": op["digest"], "written": written.get(op["name"], [])}
        for op in catalogue.get("ops", [])
    }
