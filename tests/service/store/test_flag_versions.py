"""Two projects, or two branches, each with its own version of one op, share a state folder."""

import importlib

import pytest
from released.machine import example_machine
from released.observed import TORCH
from staged import LARGE, OP, SMALL, Stack, own_id

import kernelgate
from kernelgate.flags import file, lookup, paths, source
from kernelgate.service.core.records import Catalogue, Result
from kernelgate.service.pipeline import pins
from kernelgate.service.store import export, thinning
from kernelgate.service.store.flag_versions import MOST_EARLIER
from kernelgate.service.store.schema import FlagRow, StackRow, now

OPS = """
    import torch, kernelgate

    @kernelgate.op(cases=[{}], inputs=lambda device: ())
    def x():
        return 100

    x.variant("first")(lambda: %s)
    x.variant("second")(lambda: %s)
"""


class Branches:
    """This process's stack, with an op whose source is a real file."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder

    def switch(self, text):
        (self.folder / "branch.py").write_text(f"NAME = {text!r}")
        importlib.invalidate_caches()

    def check(self, text, *, rule="", files=("branch.py",), **results):
        self.switch(text)
        stack, digest = self.stack, source.digest(files)
        stack.op = stack.op.model_copy(update={"version": digest + rule, "digest": digest, "files": list(files)})
        row = stack.db.get(StackRow, stack.name)
        row.catalogue = Catalogue.model_validate(row.catalogue).model_copy(update={"ops": [stack.op]}).model_dump()
        stack.db.commit()
        stack.check(**results)
        return stack.op

    def chosen(self, text, bucket=LARGE):
        self.switch(text)
        kernelgate.reload()
        return lookup.stacks_at("cpu")[0][0].ranking(OP, bucket)

    def kept(self):
        entry = file.read(paths.flags_file(paths.home(), self.stack.name))[self.stack.name]
        return list(entry.get("earlier", {}).get(OP, {}))


@pytest.fixture
def branches(tmp_path, no_gpu, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with Stack.opened(tmp_path) as other:
        yield Branches(Stack(other.run, own_id()), tmp_path)


@pytest.mark.slow
def test_each_has_its_own_answer_and_alternating_checks_report_nothing(tmp_path):
    program = "import demo; from kernelgate.flags import lookup; print(*lookup.ranking(demo.x, 'all', 'cpu'))"
    a, b = OPS % (10, None), OPS % (None, 10.0)
    with example_machine(tmp_path, TORCH) as machine:
        machine.watch("ops: [demo]")
        for text, code in ((a, 0), (b, 1)):  # the first sight of b can't be told from an edit that broke a variant
            machine.write("demo.py", text)
            machine.ask("check", "--offline", code=code)
        for text, winner in ((a, "first"), (b, "second")):
            machine.write("demo.py", text)
            assert machine.in_venv(program) == f"{winner}\n"
            found = machine.ask("check", "--offline")
            assert (found["flips"], found["regressions"], found["trials"]) == ([], [], [])
            assert machine.ask("flags")[0]["flags"] == {"demo.x": {"all": winner}}


def test_a_lookup_takes_the_version_that_fits_from_the_folder_or_an_export(branches, tmp_path, monkeypatch):
    first = branches.check("a", winner="fast")
    branches.check("b", winner="slow")
    branches.check("c", winner=None)
    assert (OP, first.version) in {row[1:] for row in thinning._in_use(branches.stack.db, now())}
    paths.write_atomically(tmp_path / "flags.json", export.document(branches.stack.db))
    for exported in ("", str(tmp_path / "flags.json")):
        monkeypatch.setenv("KERNELGATE_FLAGS", exported)
        seen = [(branches.chosen(text), kernelgate.digest()) for text in "abcd"]
        assert [ranking for ranking, _ in seen] == [["fast"], ["slow"], [], []]
        assert len({digest for _, digest in seen[:3]}) == 3


def test_only_so_many_are_kept(branches):
    for number in range(MOST_EARLIER + 2):
        branches.check(number)
    assert len(branches.kept()) == MOST_EARLIER and branches.chosen(1) == ["fast"]
    with pytest.warns(UserWarning, match="stale"):
        assert branches.chosen(0) == []


def test_a_stronger_rule_replaces_the_same_sources_flag(branches):
    branches.check("a")
    other = branches.check("b")
    branches.check("a", rule="stronger", winner=None)
    assert branches.kept() == [other.version] and branches.chosen("a") == []


def test_a_flag_from_before_versions_were_kept_is_not_kept(branches):
    branches.check("a")
    branches.stack.db.get(FlagRow, (branches.stack.name, OP)).earlier = None
    branches.check("b")
    assert branches.kept() == []


def test_a_version_that_never_saw_a_file_does_not_serve_while_it_is_there(branches, tmp_path):
    branches.check("a")
    (tmp_path / "table.json").write_text("3")
    branches.check("a", files=["branch.py", "table.json"])
    (tmp_path / "table.json").write_text("4")
    with pytest.warns(UserWarning, match="stale"):
        assert branches.chosen("a") == []
    (tmp_path / "table.json").unlink()
    assert branches.chosen("a") == ["fast"]


@pytest.mark.parametrize("news", ["wrong", "retired"])
def test_later_evidence_reaches_a_kept_version(branches, news):
    stack, first = branches.stack, branches.check("a")
    branches.check("b")
    if news == "wrong":
        stack.evidence.add_check(stack.run.id, first, "fast", SMALL, Result(status="wrong", bucket=SMALL))
    else:
        stack.evidence.retire([OP])
    stack.flags.publish(stack.workspace.home)
    assert branches.chosen("a") == []
    assert ("fast" in lookup.stacks_at("cpu")[0][0].failed(OP)) == (news == "wrong")
    assert branches.chosen("b") == ["fast"] and lookup.stacks_at("cpu")[0][0].failed(OP) == []


@pytest.mark.parametrize("only_this_stack", [False, True])
def test_pins_reach_kept_versions_where_their_own_evidence_allows(branches, only_this_stack):
    def pin(value, bucket=None):
        pins.Action(stack.run, stack.name, OP, bucket, "tester", "to see").pin(value, only_this_stack=only_this_stack)

    stack = branches.stack
    branches.check("a")
    branches.check("b", wrong="slow")
    branches.check("c")
    pin("slow")
    assert [branches.chosen(text) for text in "abc"] == [["slow"], ["fast"], ["slow"]]
    pin("baseline", LARGE)
    assert [branches.chosen(text) for text in "abc"] == [[]] * 3 and branches.chosen("a", SMALL) == ["slow"]
    pins.Action(stack.run, stack.name, OP, None, "tester", "seen").unpin()
    assert [branches.chosen(text) for text in "abc"] == [["fast"]] * 3
