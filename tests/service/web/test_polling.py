"""Clients that poll for flags: an unchanged answer costs little, and no change is missed."""

import itertools

import pytest
from databases import _either  # noqa: F401 (a fixture)
from filled import client_of, service_on, stack_id, statements
from staged import FEATURES, OP, STACK, Stack

from kernelgate.service.core.records import Result
from kernelgate.service.pipeline import pins
from kernelgate.service.run import Run
from kernelgate.service.store import export, export_cache
from kernelgate.service.store.flags import Flag

SIGNED = {"who": "on call", "why": "NaNs"}


def test_the_work_does_not_grow_with_the_number_of_stacks(home):
    ofrep = {"method": "POST", "url": "/ofrep/v1/evaluate/flags", "json": {"context": {"stack": stack_id(1)}}}
    exported = {"method": "GET", "url": "/api/v1/export"}
    with service_on(home, releases=4, stacks=20, samples=0) as service, client_of(service) as api:
        for request in (ofrep, exported):
            unchanged = {"If-None-Match": api.request(**request).headers["ETag"]}
            api.post("/api/v1/runs", json={"command": "poll"} | SIGNED).raise_for_status()  # a write, but of no flag
            with statements() as asked:
                assert api.request(**request, headers=unchanged).status_code == 304
            assert len(asked) < 10
        pin = {"stack": stack_id(1), "value": False, "only_this_stack": True}
        api.post("/api/v1/flags/triton.tma/pin", json=pin | SIGNED).raise_for_status()
        with statements() as asked:
            assert api.request(**exported, headers=unchanged).status_code == 200
        assert len(asked) < 30


def test_the_export_of_one_stack_follows_its_candidates_and_other_models_pins_and_reads_no_other(home):
    with service_on(home, releases=4, stacks=4, samples=0) as service, service.workspace() as workspace:
        db, chosen = workspace.db, [stack_id(0)]
        export_cache.get(db, chosen)
        for stack, alone in ((stack_id(3), True), (stack_id(1), False)):
            before = export_cache.get(db, chosen).content
            pins.Action(Run(workspace), stack, "softmax", None, **SIGNED).pin("baseline", only_this_stack=alone)
            assert before != export_cache.get(db, chosen).content == export.document(db, chosen)
        with statements() as asked:
            export_cache.get(db, chosen)
        [counted] = [one for one in asked if "FROM probes" in one]
        assert "probes.stack_id IN" in counted


@pytest.mark.usefixtures("either")
def test_the_kept_export_follows_every_kind_of_change(tmp_path):
    with Stack.opened(tmp_path) as stack:
        other, run, seen = Stack(stack.run, "s2"), stack.run, []

        def set_and_never_publish():
            stack.flags.set(run.id, Flag.of_op(stack.op, {}), "as measured")
            stack.db.commit()

        def retire():
            stack.evidence.retire()
            stack.db.commit()

        for change in (
            stack.check,
            lambda: pins.Action(other.run, "s2", "tma", None, **SIGNED).pin(False),
            other.check,
            lambda: pins.Action(run, STACK, "tma", None, **SIGNED).unpin(),
            lambda: pins.Action(run, STACK, OP, None, **SIGNED).pin("slow"),
            lambda: pins.Action(run, STACK, OP, None, **SIGNED).unpin(),
            lambda: stack.evidence.add_probe(run.id, FEATURES[1], Result(status="absent", reason="it is gone")),
            lambda: (stack.edit(), stack.check()),
            set_and_never_publish,
            retire,
        ):
            change()
            for chosen in ([], [STACK]):
                assert export_cache.get(stack.db, chosen).content == export.document(stack.db, chosen)
            seen.append(export_cache.get(stack.db).etag)
        assert all(tag != before for before, tag in itertools.pairwise(seen))
