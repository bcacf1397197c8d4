"""Faults on a real GPU. Run these by themselves: one takes all of its memory, and trials wait for it to be idle."""

import contextlib
import sys

import torch
from helpers import Project

MINE = """
    import torch, triton, triton.language as tl, kernelgate

    @triton.jit
    def stray(x):
        tl.store(x.to(tl.int64).to(tl.pointer_type(tl.float32)), 1.0)

    @kernelgate.op(cases=[{}], inputs=lambda device: (torch.randn(1 << 25, device=device),))
    def triple(x):
        return x + x + x
"""


def test_a_gpu_fault_or_hang_harms_no_later_variant(tmp_path):
    project = Project(tmp_path)
    project.write("watchlist.yaml", "ops: [mine]\nlimits: {job_seconds: 8}")
    variants = """
    triple.variant("fault")(lambda x: (stray[(1,)](64), 3 * x)[1])
    triple.variant("hang")(lambda x: (torch.cuda._sleep(60 * 10**9), 3 * x)[1])
    triple.variant("fused")(lambda x: 3 * x)
    """
    project.write("mine.py", MINE + variants)
    checks = {row["variant"]: row["status"] for row in project.json("check")["trials"] if row["kind"] == "check"}
    assert checks == {"fault": "crashed", "hang": "timeout", "fused": "right"}
    assert list(project.flags()["mine.triple"].values()) == ["fused"]


def test_a_baseline_that_asserts_on_a_ragged_twin_counts_against_no_variant(tmp_path):
    source = """
        import torch, kernelgate

        def inputs(device, rows):
            return torch.randn(rows, 8, device=device), torch.tensor([4095], device=device)

        @kernelgate.op(cases=[{"rows": 4096}], inputs=inputs)
        def pick(x, at):
            return x[at]

        pick.variant("select")(lambda x, at: x.index_select(0, at))
    """
    project = Project(tmp_path)
    project.write("watchlist.yaml", "ops: [mine]")
    project.write("mine.py", source)
    report = project.json("check")
    assert [row["status"] for row in report["trials"] if row["kind"] == "check"] == ["right"] and not report["errors"]


@contextlib.contextmanager
def other_work(project):
    load = "import torch\nx = torch.ones(1 << 28).cuda()\nprint(flush=True)\nfor _ in range(200_000): x.sum().item()"
    other = project.start(sys.executable, "-c", load)
    try:
        other.stdout.readline()
        yield
    finally:
        other.kill()
        other.communicate()


def test_nothing_is_timed_while_other_work_has_the_gpu(tmp_path):
    project = Project(tmp_path)
    project.write("watchlist.yaml", "ops: [mine]")
    project.write("mine.py", MINE + '\n    triple.variant("fused")(lambda x: 3 * x)')
    with other_work(project):
        report = project.json("check")
    assert report["flips"] == []
    assert "the GPU is busy" in report["skipped"][0]["why"]


def test_other_work_that_empties_the_cache_turns_no_feature_off(tmp_path):
    project = Project(tmp_path)
    project.write("watchlist.yaml", "features: {memory.l2_persistence: , allocator.cross_stream_reuse: }")
    assert [row["status"] for row in project.json("probe")] == ["supported"] * 2
    with other_work(project):
        assert {row["status"] for row in project.json("probe")} <= {"supported", "unknown"}
    assert list(project.flags().values()) == [True] * 2


@contextlib.contextmanager
def all_memory_but(spare):
    """Held by this process, which to a check is another."""
    held = torch.empty(torch.cuda.mem_get_info()[0] - spare, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del held
        torch.cuda.empty_cache()


def test_memory_that_another_process_holds_counts_against_no_variant(tmp_path):
    project = Project(tmp_path)
    project.write("watchlist.yaml", "ops: [mine]")
    project.write("mine.py", MINE + '\n    triple.variant("fused")(lambda x: 3 * x)')
    with all_memory_but(800 << 20):  # room for a context, and little else
        report = project.json("check")
    assert [report[key] for key in ("flips", "trials", "errors")] == [[]] * 3
    assert any("out of memory" in row["why"] for row in report["skipped"])
    assert [flip["new"] for flip in project.json("check")["flips"]] == ["fused"]


def test_memory_that_another_process_holds_turns_no_feature_off(tmp_path):
    project = Project(tmp_path)
    project.write("watchlist.yaml", "features: {torch.fp8_matmul: }")  # it takes torch's errors for a refusal
    assert [row["status"] for row in project.json("probe")] == ["supported"]
    with all_memory_but(100 << 20):  # no room for a context
        assert [row["status"] for row in project.json("probe")] == ["unknown"]
    assert project.flags() == {"torch.fp8_matmul": True}
