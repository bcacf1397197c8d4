"""A variant's size limit and its lack of a second derivative, from the store to a lookup."""

import pytest
from staged import LARGE, OP, SMALL, Stack, own_id

import kernelgate
from kernelgate.flags import file, lookup
from kernelgate.service.pipeline import pins
from kernelgate.service.store import export
from kernelgate.service.store.flags import Flag


def test_they_reach_lookups_through_pins_and_exports_and_count_in_the_digest(tmp_path, no_gpu, monkeypatch):
    def seen():
        kernelgate.reload()
        [table] = lookup.stacks_at("cpu")[0]
        return table.limit(OP, LARGE, "slow"), table.limit(OP, SMALL, "slow"), table.first_order(OP)

    with Stack.opened(tmp_path) as other:
        stack, digests = Stack(other.run, own_id()), set()
        stack.check()
        for bounds in ({"limits": {LARGE: {}}}, {"first_order": {"fast"}}, {"limits": {LARGE: {"slow": 99}}}):
            with stack.run.recorded("check"):
                flag = Flag.of_op(stack.op, {LARGE: ["fast"]}, **bounds)
                stack.flags.set(stack.run.id, flag, "as measured")
                stack.flags.publish(stack.workspace.home)
            assert seen()[2] == sorted(bounds.get("first_order", []))
            digests.add(kernelgate.digest())
        assert len(digests) == 3
        assert Flag.of_op(stack.op, {}, limits={LARGE: {}}) == Flag.of_op(stack.op, {})
        for value in ("slow", "baseline"):
            pins.Action(stack.run, stack.name, OP, None, "tester", "to see").pin(value)
            assert seen() == (99, None, [])
        (tmp_path / "flags.json").write_bytes(export.document(stack.db))
    monkeypatch.setenv("KERNELGATE_FLAGS", str(tmp_path / "flags.json"))
    assert seen() == (99, None, [])


@pytest.mark.parametrize(
    "basis",
    [{"limits": {"b": {"v": limit}}} for limit in ("9", -1, True, 1.5)] + [{"limits": {"b": 9}}, {"first_order": "v"}],
)
def test_a_malformed_one_spoils_the_file(basis):
    with pytest.raises(ValueError, match="wrong form"):
        file.loads(file.dumps({"s1": {"flags": {}, "basis": {OP: basis}}}))
