"""Top-k with no GPU: the baseline, the judge of results, the plans, and the kernels compiled for each architecture."""

import itertools

import pytest
import torch

from kernelgate.cuda import compiler
from kernelgate.kernels import _topk, topk
from kernelgate.kernels._topk import cases, radix, warp

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_with_no_flags_topk_is_pytorchs(dtype):
    x = (10 * torch.randn(2, 3, 7)).to(dtype)
    for k in (0, 3, 7):
        result = topk(x, k)
        assert type(result) is torch.return_types.topk and all(map(torch.equal, result, torch.topk(x, k)))
    assert topk(x[:0], 2).indices.shape == (0, 3, 2) and topk(x[0, 0, 0], 1).values == x[0, 0, 0]


@pytest.mark.parametrize("k", [-1, 8])
def test_a_k_out_of_range_is_named(k):
    with pytest.raises(ValueError, match=f"size of the last dimension, 7, and is {k}"):
        topk(torch.randn(2, 7), k)


def test_it_traces_as_one_graph_for_any_size_and_k():
    compiled = torch.compile(lambda x, k: topk(x, k), fullgraph=True, dynamic=True, backend="aot_eager")
    for cols, k in ((9, 3), (20, 5)):
        x = torch.randn(4, cols)
        assert torch.equal(compiled(x, k).indices, x.topk(k).indices)


def test_a_variants_gradient_is_scattered_by_its_own_indices(monkeypatch):
    def last_of_the_ties(x, k, by_warps):
        return x[:, -k:].clone(), torch.arange(x.shape[1] - k, x.shape[1]).repeat(len(x), 1)

    x = torch.ones(1, 5, requires_grad=True)
    monkeypatch.setattr(_topk, "_select", last_of_the_ties)
    values, indices = topk.function("warp")(x, 2)
    values.backward(torch.tensor([[2.0, 3.0]]))
    assert x.grad.tolist() == [[0, 0, 0, 2, 3]] and not indices.requires_grad


@pytest.mark.parametrize(
    ("values", "indices", "is_right"),
    [
        ([torch.nan, 5, 2], [4, 1, 0], True),
        ([torch.nan, 5, 2], [4, 1, 2], True),
        ([torch.nan, 5, 2], [4, 1, 3], False),
        ([torch.nan, 5, 1], [4, 1, 0], False),
        ([torch.nan, 2, 5], [4, 0, 1], False),
        ([5, 2, 2], [1, 0, 2], False),
        ([torch.nan, 5, 2], [-1, 1, 0], False),
        ([torch.nan, 5, 2], [5, 1, 0], False),
        ([torch.nan, 5, 2, 2], [4, 1, 2, 0], True),
        ([torch.nan, 5, 2, 2], [4, 1, 2, 2], False),
    ],
)
def test_a_result_may_break_ties_in_any_way_and_differ_in_nothing_else(values, indices, is_right):
    right = cases.reference(torch.tensor([2, 5, 2, 1, -torch.nan], dtype=torch.float64), len(values))
    assert cases.compare((torch.tensor(values, dtype=torch.float32), torch.tensor(indices)), right) is is_right


def test_the_baseline_passes_on_the_edge_cases():
    for case in cases.EDGES:
        x, k = cases.inputs(CPU, **case | {"cols": min(case["cols"], 2000)})
        assert cases.compare(topk(x, k), cases.reference(x.double(), k))


def test_cases_with_gradients_have_no_ties():
    for case in (case for case in cases.CASES if case.get("grad")):
        x, _ = cases.inputs(CPU, **case | {"rows": 1})
        assert len(x.unique()) == case["cols"]


def test_calls_fall_in_a_few_classes():
    def size_class(rows, cols, k):
        return cases.size_class(torch.empty(rows, cols, device="meta"), k)

    assert size_class(65536, 256, 8) == size_class(9000, 1001, 16) == "short rows, small k"
    assert size_class(65536, 256, 17) == size_class(1, 16384, 1024) == "rows"
    assert size_class(1, 50257, 1) == size_class(64, 2**20, 1024) == "long rows"
    assert size_class(8, 256, 8) == "small"
    assert size_class(4096, 4096, 0) == size_class(4096, 4096, 1025) == "other"


def test_a_warps_lanes_hold_the_row_and_outnumber_k():
    for cols, k in itertools.product(range(1, cases.WARP_COLS + 1), range(1, cases.WARP_K + 1)):
        config = warp.choose(cols, k)
        assert config.lanes * config.items >= cols and 2 * k <= config.lanes <= 32


@pytest.mark.parametrize("itemsize", [2, 4])
def test_a_block_holds_every_level_that_it_is_given(itemsize):
    widths = [min(2**31 - 1, round(1.3**power) + more) for power in range(83) for more in (0, 1)]
    for cols, k in itertools.product([*widths, cases.BLOCK_COLS, cases.BLOCK_COLS + 1], (1, 2, 50, 513, 1024)):
        if k > cols:
            continue
        config = radix.choose(cols, k, itemsize)
        levels, segment = (cols, *config.widths), 1 << config.shift
        assert config.threads * config.items >= max(levels[-1], k * segment)
        assert config.threads <= 1024 and config.threads % 32 == 0 and config.room % 32 == 0 and config.room >= k
        assert len(levels) <= radix.defines(config, torch.float32)["LEVELS"]
        assert config.shared_bytes <= 46 * 1024
        for below, width in itertools.pairwise(levels):
            assert 16 <= segment * itemsize <= 512 and width * itemsize % 16 == 0
            assert k * segment <= below <= width * segment - (16 // itemsize - 1)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_80", torch.bfloat16), ("sm_90a", torch.float32), ("sm_100a", torch.float16), ("sm_120a", torch.bfloat16)],
)
def test_each_kernel_compiles(arch, dtype):
    def ptx(source, defines):
        return compiler.build(compiler.read(source), arch, defines).ptx

    by_warp = ptx(warp.SOURCE, warp.defines(warp.choose(256, 8), dtype))
    assert "shfl.sync.bfly" in by_warp and "vote.sync.any" in by_warp and "redux" not in by_warp
    for cols in (4096, 131072):
        by_block = ptx(radix.SOURCE, radix.defines(radix.choose(cols, 50, dtype.itemsize), dtype))
        assert "atom.shared.add" in by_block and "redux.sync" in by_block
    assert "ld.global.nc.v4" in ptx(radix.MAXIMA_SOURCE, radix.maxima_defines(dtype))
