"""The top-k variants, forced on, on a real GPU."""

import contextlib
import random
import threading

import pytest
import torch

import kernelgate
from kernelgate.kernels import topk
from kernelgate.kernels._topk import cases
from kernelgate.trials import correctness

GPU = torch.device("cuda:0")
SHAPES = {
    "warp": [(1, 1), (7, 7), (33, 2), (128, 4), (256, 8), (255, 8), (512, 16), (1001, 16), (1024, 1)],
    "radix": [(1, 1), (256, 32), (777, 100), (1024, 1024), (4096, 32), (4096, 400), (5001, 1024), (16384, 50)],
    "segments": [(16385, 1), (16385, 1024), (50257, 50), (65536, 400)],
}
ORDINARY = {"warp": (256, 8), "radix": (2048, 32), "segments": (20000, 50)}


def forced(variant, x, k):
    with kernelgate.override({"topk": variant}):
        assert topk.chosen(x, k) == variant
        return topk(x, k)


def assert_top(result, x, k):
    """Every variant gives the start of a stable sort, and the very bits of the input."""
    plain = torch.where(x.isnan(), torch.nan, x.float() + 0)
    expected = plain.sort(descending=True, stable=True).indices[..., :k]
    assert torch.equal(result.indices, expected)
    assert torch.equal(result.values.view(torch.uint8), x.gather(-1, expected).view(torch.uint8))


def mixed(rows, cols, dtype=torch.float32):
    return cases.draw("mixed", rows, cols, dtype, GPU)


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("variant", SHAPES)
def test_every_kind_of_row_gives_the_start_of_a_stable_sort(variant, dtype):
    for cols, k in SHAPES[variant]:
        x = mixed(len(cases.KINDS), cols, dtype)
        assert_top(forced(variant, x, k), x, k)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_warps_whose_rows_have_few_ties(dtype):
    # One row of many ties sends all the rows of its warp the slow way.
    for cols, k in SHAPES["warp"]:
        x = cases.draw("special" if cols > 200 else "normal", 37, cols, dtype, GPU)
        x[:20].normal_()
        assert_top(forced("warp", x, k), x, k)


@pytest.mark.parametrize("variant", SHAPES)
def test_large_batches_of_random_shapes(variant):
    rng = random.Random(0)
    least, most = {"warp": (0, 10), "radix": (0, 14), "segments": (14.1, 19)}[variant]
    for _ in range(30):
        cols = round(2 ** rng.uniform(least, most))
        k = min(cols, round(2 ** rng.uniform(0, 4 if variant == "warp" else 10)))
        x = cases.draw(rng.choice(("mixed", "normal")), max(2**21 // cols, 9), cols, torch.bfloat16, GPU)
        assert_top(forced(variant, x, k), x, k)


@pytest.mark.parametrize(("cols", "k"), [(300001, 1024), (2**24 + 3, 1000), (2**23, 1)])
def test_large_rows_with_maxima_of_maxima(cols, k):
    x = mixed(len(cases.KINDS), cols)
    assert_top(forced("segments", x, k), x, k)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", SHAPES)
def test_large_inputs_of_every_bit_pattern(variant, dtype):
    cols, k = {"warp": (16, 8), "radix": (1024, 400), "segments": (32768, 1024)}[variant]
    x = torch.arange(-(2**15), 2**15, device=GPU).short().view(dtype).view(-1, cols)
    x = torch.cat([x, -x.flip(-1), x.flatten().roll(cols // 2 + 3).view_as(x)])
    assert_top(forced(variant, x, k), x, k)


@pytest.mark.parametrize("variant", SHAPES)
def test_any_rank_stride_and_alignment(variant):
    cols, k = ORDINARY[variant]
    flat = torch.randn(4 * cols + 1, device=GPU, dtype=torch.bfloat16)
    cube = flat[:-1].view(2, 2, cols)
    for x in (flat[1:].view_as(cube), cube[:, -1], cube[0, :, 3:], cube[0, 0], cube[0, 0].expand(2, -1), cube[0, :1]):
        assert_top(forced(variant, x, k), x, k)
    for x in (flat[: 2 * cols].view(-1, 2).T, cube.transpose(0, 1), flat[:1].expand(cols)):
        assert_top(forced(variant, x, k), x, k)


@pytest.mark.parametrize("variant", SHAPES)
def test_gradients_go_to_the_returned_indices(variant):
    cols, k = ORDINARY[variant]
    x = cases.draw("few values", 3, cols, torch.float32, GPU).requires_grad_()
    values, indices = forced(variant, x, k)
    weights = torch.randn_like(values)
    assert not indices.requires_grad
    assert torch.equal(*(torch.autograd.grad(y, x, weights)[0] for y in (values, x.gather(-1, indices))))


@pytest.mark.parametrize("variant", SHAPES)
def test_trials_find_each_variant_right_on_small_and_large_cases(variant):
    timed = [case for case in cases.CASES if case["dtype"] == "float32"]
    found = [correctness.check(topk, variant, case, GPU, contextlib.nullcontext) for case in (*cases.EDGES, *timed)]
    assert {one["status"] for one in found} - {"declined"} == {"right"}, found


@pytest.mark.parametrize(
    ("variant", "cols"), [("warp", 256), ("radix", 4096), ("segments", 131072), ("segments", 2**31 - 1)]
)
@pytest.mark.usefixtures("room")
def test_past_two_billion_elements(variant, cols):
    x = torch.zeros(2**31 // cols + 1, cols, device=GPU, dtype=torch.bfloat16)
    x[-1, -1], x[-1, cols // 2] = 2, 1
    values, indices = forced(variant, x, 3)
    assert values[-1].tolist() == [2, 1, 0] and indices[-1].tolist() == [cols - 1, cols // 2, 0]
    assert indices[-2].tolist() == [0, 1, 2]


@pytest.mark.parametrize("variant", SHAPES)
def test_what_a_variant_cannot_do_is_left_to_the_baseline(variant):
    cols, k = ORDINARY[variant]
    x = torch.randn(2, cols, device=GPU)
    with kernelgate.override({"topk": variant}):
        for args in ((x, 0), (x, 1025), (x[:0], k), (x.double(), k), (x.int(), k), (x.cpu(), k), (x[0, 0], 1)):
            assert topk.chosen(*args) == "baseline"
        with pytest.raises(ValueError, match="size of the last dimension, 3, and is 4"):
            topk(x[:, :3], 4)


@pytest.mark.parametrize(("variant", "dynamic"), [("warp", False), ("radix", True), ("segments", True)])
def test_variants_compile_as_one_graph_with_their_gradients(variant, dynamic):
    torch.compiler.reset()
    cols, k = ORDINARY[variant]
    x = cases.draw("few values", 5, cols, torch.float32, GPU).requires_grad_()
    with kernelgate.override({"topk": variant}):
        result = torch.compile(lambda x, k: topk(x, k), fullgraph=True, dynamic=dynamic)(x, k)
    assert_top(result, x.detach(), k)
    result.values.sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x).scatter_(-1, result.indices, 1))


@pytest.mark.parametrize("variant", SHAPES)
def test_capture_in_a_cuda_graph(variant):
    cols, k = ORDINARY[variant]
    x, graph = mixed(9, cols), torch.cuda.CUDAGraph()
    forced(variant, x, k)
    with torch.cuda.graph(graph):
        result = forced(variant, x, k)
    x.normal_()
    graph.replay()
    assert_top(result, x, k)


@pytest.mark.parametrize("variant", SHAPES)
def test_several_threads_each_on_its_own_stream(variant):
    cols, k = ORDINARY[variant]
    results = []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(2, cols, device=GPU)
            results.append((topk(x, k), x))

    threads = [threading.Thread(target=work) for _ in range(3)]
    with kernelgate.override({"topk": variant}):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    torch.cuda.synchronize()
    assert len(results) == len(threads)
    for result, x in results:
        assert_top(result, x, k)
