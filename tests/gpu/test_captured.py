"""Captured calls, from a real check to a real graph. Run these by themselves: trials wait for an idle GPU."""

import json

import pytest
from helpers import Project

from kernelgate.flags import graphs

OPS = """
    import time, torch, kernelgate
    from kernelgate.flags.stress_kinds import KINDS

    def dawdle():
        until = time.perf_counter() + 1e-3
        while time.perf_counter() < until:
            pass

    def inputs(device, rows, grad):
        return (torch.randn(rows, 1024, device=device, requires_grad=grad),)

    options = {"inputs": inputs, "unchecked": dict.fromkeys(KINDS, "only the timing is under test")}

    @kernelgate.op(cases=[{"rows": 2048, "grad": False}, {"rows": 2048, "grad": True}], **options)
    def scale(x):
        return x * 2 * 2 * 2 * 2 * 2 * 2

    @scale.variant("fused")
    def scale_fused(x):
        dawdle()
        return x * 64

    @kernelgate.op(cases=[{"rows": 2048, "grad": False}], **options)
    def halve(x):
        return x / 2 / 2 / 2 / 2 / 2 / 2

    @halve.variant("waits")
    def halve_waits(x):
        dawdle()
        if torch.cuda.is_current_stream_capturing():
            x[0, 0].item()
        return x / 64

    @halve.variant("breaks")
    def halve_breaks(x):
        dawdle()
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().query()  # which torch lets through, and CUDA refuses
        return x / 64
"""

USER = """
    import torch
    from mine import halve, scale

    side = torch.cuda.Stream()
    for op, grad in ((scale, False), (scale, True), (halve, False)):
        x, graph = torch.randn(2048, 1024, device="cuda", requires_grad=grad), torch.cuda.CUDAGraph()

        def step(function):
            y = function(x)
            return y.detach(), *(torch.autograd.grad(y, x, y.detach()) if grad else ())

        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(op)
        with torch.cuda.graph(graph, stream=side):
            captured, got = op.chosen(x), step(op)
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(got, step(op.baseline))
        print(op.chosen(x), captured)
"""

# Its process has launched neither variant before the capture, and has no compiled kernel to load.
FIRST_LAUNCH = """
    import torch
    from kernelgate.flags import file, gpus, graphs, paths
    from kernelgate.flags.packages import Installed
    from kernelgate.flags.stack import identify
    from kernelgate.kernels import softmax
    import kernelgate

    draw = lambda columns, **options: torch.randn(64, columns, device="cuda", **options)
    calls = ("warp", draw(500)), ("one_pass", draw(4096, dtype=torch.bfloat16)), ("warp", draw(256, requires_grad=True))
    flags = {feature: True for variant in softmax.variants.values() for feature in variant.requires}
    flags[softmax.name] = {graphs.entry(softmax.bucket(x)): name for name, x in calls}
    stack = identify(gpus.visible()[0][0], Installed())
    content = file.dumps({stack.id: {"description": {}, "flags": flags, "basis": {}}})
    paths.write_atomically(paths.flags_file(paths.home(), stack.id), content)
    kernelgate.reload()

    side = torch.cuda.Stream()
    for _, x in calls:
        graph, dy = torch.cuda.CUDAGraph(), torch.randn_like(x)

        def step(function):
            y = function(x)
            return y.detach(), *(torch.autograd.grad(y, x, dy) if x.requires_grad else ())

        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(softmax)
        with torch.cuda.graph(graph, stream=side):
            captured, got = softmax.chosen(x), step(softmax)
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(got, step(softmax.baseline))
        print(softmax.chosen(x), captured)
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("captured"))
    project.write("mine.py", OPS)
    project.write("watchlist.yaml", "ops: [mine]")
    return project, project.json("check", "--offline", "--op", "scale", "--op", "halve")


def test_a_variant_that_is_slow_only_on_the_host_wins_captured_calls_with_and_without_gradients(checked):
    project, report = checked
    flag = project.flags()["mine.scale"]
    story = json.dumps([report[key] for key in ("trials", "benchmarks", "skipped", "errors")], indent=1)
    assert [(graphs.is_entry(bucket), variant) for bucket, variant in flag.items()] == [(True, "fused")] * 2, story
    assert project.python(USER).stdout.splitlines() == ["baseline fused", "baseline fused", "baseline baseline"]


def test_a_variant_that_cannot_be_captured_loses_once_and_is_not_barred(checked):
    project, report = checked
    tried = [row for row in report["trials"] if (row["op"], row["kind"]) == ("mine.halve", "graph")]
    assert sorted((row["variant"], row["status"]) for row in tried) == [
        ("breaks", "unsupported"),
        ("waits", "unsupported"),
    ]
    assert all(f"{row['variant']} can't be captured" in row["reason"] for row in tried), tried
    [entry] = project.json("explain", "halve")
    assert (entry["value"], [row["status"] for row in entry["variants"]]) == ({}, ["right", "right"])


def test_a_bundled_kernel_can_be_compiled_and_first_launched_inside_a_capture(tmp_path):
    project = Project(tmp_path, TRITON_CACHE_DIR=str(tmp_path / "triton"))
    assert project.python(FIRST_LAUNCH).stdout.splitlines() == ["baseline warp", "baseline one_pass", "baseline warp"]
