"""A real upgrade of NVRTC on a Hopper GPU, for a stack that has 13.0. pip fetches the wheel."""

import pytest
from helpers import Project
from symbols import fetch

from kernelgate.flags.packages import Installed

WATCHLIST = """
    sources: {nvrtc: {kind: folder, package: nvidia-cuda-nvrtc, path: wheels}}
    features:
      mma.wgmma:
      mine.redux: {compile: {file: mine.cu, expect: redux.sync}}
      mine.redux_runs: {compile: {file: mine.cu, expect: redux.sync}, run: "mine:works"}
      mine.load: {compile: {file: mine.py, kernel: load, signature: {x: "*fp32"}, expect: ld.global}}
    ops: [mine]
    benchmarks: [stack.graph]
"""
MINE = """
    import torch, triton, triton.language as tl, kernelgate

    def works(device):
        return device.type == "cuda"

    @triton.jit
    def load(x):
        tl.store(x + 1, tl.load(x))

    @kernelgate.op(cases=[{}], inputs=lambda device: (torch.randn(1 << 25, device=device),))
    def triple(x):
        return x + x + x

    triple.variant("fused", requires=["warp.redux"])(lambda x: 3 * x)
"""


def test_a_wheel_that_appears_in_a_folder_is_tried_and_its_flags_are_ready(tmp_path):
    if not (Installed().version("nvidia-cuda-nvrtc") or "").startswith("13.0."):
        pytest.skip("needs a stack with NVRTC 13.0")
    project = Project(tmp_path)
    project.write("watchlist.yaml", WATCHLIST)
    project.write("mine.py", MINE)
    project.write("mine.cu", "__global__ void k(unsigned* x) { *x = __reduce_add_sync(~0u, x[threadIdx.x]); }")
    fetch("nvidia-cuda-nvrtc", "13.2.86", tmp_path / "wheels")

    report = project.json("check", "--offline")
    (installed, candidate), [verdict] = report["stacks"], report["candidates"]
    assert (installed["loaded"]["nvrtc"], candidate["loaded"]["nvrtc"]) == ("13.0", "13.2")
    assert verdict["complete"] and not verdict["regression"]
    statuses = {row["feature"]: row["status"] for row in report["probes"] if row["stack"] == candidate["id"]}
    assert [statuses[f"mine.{name}"] for name in ("redux", "redux_runs", "load")] == [
        "compiles",
        "supported",
        "compiles",
    ]
    assert {row["op"] for row in report["benchmarks"] if row["stack"] == candidate["id"]} == {
        "mine.triple",
        "stack.graph",
    }
    program = "import torch, mine; print(mine.triple.chosen(torch.empty(1 << 25, device='cuda')))"
    assert project.execute(verdict["python"], "-c", program).stdout == "fused\n"
