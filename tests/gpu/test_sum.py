"""The sum's variants, forced on, on a real GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelgate
from kernelgate.kernels import reduce_sum
from kernelgate.kernels._sum import cases
from kernelgate.status import Status
from kernelgate.trials import correctness

LONG = [(33, 16384), (3, 131077), (1, 70001), (257, 16391)]
SHAPES = {
    "staged": [(2501, 63), (1, 1), (9001, 1), (4099, 2), (3001, 3), (2049, 4), (1500, 6), (1024, 32), (333, 56)],
    "plain": [*LONG, (37, 128), (37, 129), (5, 319), (5, 640), (7, 1001), (6, 8191)],
    "tree": LONG,
    "shuffle": LONG,
    "grid": [(33, 70001), *LONG[:3]],
    "cluster": [(33, 16391), (70, 16385)],
}


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    return tmp_path_factory.mktemp("cubins")


@pytest.fixture(params=SHAPES)
def variant(request, home, cubins):
    # One cache for all the tests, or each kernel of a file would compile the file again.
    (home / "cache").mkdir(parents=True)
    (home / "cache/cubins").symlink_to(cubins)
    with kernelgate.override({"reduce_sum": request.param}):
        yield request.param


def exact(rows, cols, dtype=torch.bfloat16, offset=0):
    """Values whose sum no order of adding rounds. None is zero, so none can be skipped or repeated unseen."""
    flat = torch.randint(-32, 32, (rows * cols + offset,)).add(0.5).div(32).to("cuda", dtype)
    return flat[offset:].view(rows, cols)


def assert_exact(out, x, dim=-1):
    expected = x.cpu().double().sum(dim).to(x.dtype)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", cases.FLOATS)
def test_every_element_counts_once_at_any_alignment(variant, dtype):
    for position, (rows, cols) in enumerate(SHAPES[variant]):
        x = exact(rows, cols, dtype, offset=position % 4)
        assert reduce_sum.chosen(x, -1) == variant
        assert_exact(reduce_sum(x, -1), x)


def test_large_numbers_of_random_shapes(variant):
    for _ in range(150):
        rows, cols = (int(2 ** (limit * torch.rand(()))) for limit in (9, 18))
        x = cases.inputs(torch.device("cuda"), rows, cols, ("float16", "float32")[rows % 2])[0]
        assert torch.equal(reduce_sum(x, 1), x.double().sum(1).to(x.dtype))


@pytest.mark.parametrize("variant", ["staged", "plain", "tree", "shuffle", "grid"], indirect=True)
def test_a_whole_tensor_and_the_last_of_any_number_of_dims(variant):
    x = exact(6, 7 if variant == "staged" else 40001, torch.float32).view(2, 3, -1)
    for tensor, dim in ((x, None), (x, 2), (x.flatten(), 0)):
        assert reduce_sum.chosen(tensor, dim) == variant
        assert_exact(reduce_sum(tensor, dim), tensor, dim)


def test_large_sums_are_accurate_and_the_same_every_time(variant):
    x = torch.rand({"staged": (2**18, 63), "cluster": (55, 2**19 + 1)}.get(variant, (2, 2**24 + 1)), device="cuda")
    first = reduce_sum(x, -1)
    torch.testing.assert_close(first.double(), x.double().sum(-1), rtol=1e-6, atol=0)
    assert all(torch.equal(reduce_sum(x, -1), first) for _ in range(20))


def test_halves_are_added_in_fp32(variant):
    x = torch.full(SHAPES[variant][0], 60000, dtype=torch.float16, device="cuda")
    half = x.shape[1] // 2
    x[:, half:], x[:, 2 * half :] = -60000, 0
    assert not reduce_sum(x, -1).any()


def test_the_trials_find_it_right_on_edge_cases_and_large_ones(variant):
    chosen = [*reduce_sum.spec.edge_cases, *(case for case in reduce_sum.spec.cases if case["dtype"] == "float16")]
    found = [correctness.check(reduce_sum, variant, c, torch.device("cuda:0"), contextlib.nullcontext) for c in chosen]
    assert {one["status"] for one in found} == {Status.RIGHT, Status.DECLINED}, found


@pytest.mark.usefixtures("room")
def test_past_four_billion_elements(variant):
    flat = torch.zeros(2**32 + 2**26, dtype=torch.float16, device="cuda")
    flat[0], flat[2**31], flat[2**32], flat[-1] = 1, 2, 4, 8
    long = [len(flat) // 64, len(flat)]
    for cols in {"staged": [64], "plain": [256, 4096, *long], "cluster": long[:1]}.get(variant, long):
        x = flat.view(-1, cols)
        expected = x.new_zeros(len(x))
        for at in (0, 2**31, 2**32, len(flat) - 1):
            expected[at // cols] += flat[at]
        assert reduce_sum.chosen(x, -1) == variant
        assert torch.equal(reduce_sum(x, -1), expected)


def test_the_rest_is_left_to_the_baseline(variant):
    x = exact(*SHAPES[variant][0])
    leaf = x.clone().requires_grad_()
    others = [(x, 0), (x, (0, 1)), (x[:0], 1), (x[:, :0], 1), (x[:, ::2], 1), (x.double(), 1), (x.cpu(), 1), (leaf, 1)]
    for args in (*others, (x[0, 0], None)):
        assert reduce_sum.chosen(*args) == "baseline"
    with torch.autocast("cuda"):
        assert reduce_sum(x, 1).dtype == torch.float32
    reduce_sum(leaf, 1).sum().backward()
    assert torch.equal(leaf.grad, torch.ones_like(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_as_one_graph(variant, dynamic):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("inductor" if variant == "plain" else "aot_eager")(graph, inputs)

    compiled = torch.compile(lambda x: reduce_sum(x, -1), fullgraph=True, dynamic=dynamic, backend=backend)
    for rows, cols in SHAPES[variant][:3]:
        x = exact(rows, cols)
        assert_exact(compiled(x), x)
    assert all("kernelgate.reduce_sum" in code for code in graphs)


def test_it_is_captured_in_a_cuda_graph(variant):
    shape = SHAPES[variant][1 if variant in ("plain", "tree", "shuffle") else 0]
    x, graph = exact(*shape), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = reduce_sum(x, -1)
    for _ in range(2):
        x.copy_(exact(*shape))
        graph.replay()
        assert_exact(out, x)


def test_large_sums_run_on_several_threads_and_streams_at_once(variant):
    inputs = [exact(*((2**16, 63) if variant == "staged" else (40, 2**17 + 1))) for _ in range(4)]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([reduce_sum(x, -1) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(4) as pool:
        for x, outs in zip(inputs, pool.map(work, inputs), strict=True):
            assert (outs == outs[0]).all()
            assert_exact(outs[0], x)
