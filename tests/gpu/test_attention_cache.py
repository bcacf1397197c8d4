"""Attention on a static cache, on a real GPU."""

import pytest
import torch
from attending import CACHES, assert_attends, padded_cache, static_cache

import kernelgate
from kernelgate.kernels import attention

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture(params=["baseline", "split_keys"])
def variant(request):
    with kernelgate.override({"attention": request.param}):
        yield request.param


@pytest.mark.parametrize("width", [8, 80, 128, 256])
def test_each_mask_gives_the_definitions_output(variant, width):
    for queries, keys, lengths, masked, causal, window in [*CACHES, (1, 40000, [40000, 12345], True, True, None)]:
        qkv, mask = static_cache(queries, keys, lengths, masked, heads=6, width=width, **BF16)
        assert attention.chosen(*qkv, **mask) == variant
        assert_attends(attention, *qkv, causal=causal, window=window, **mask)


@pytest.mark.parametrize("keys", [60, 3000])  # one split, and many
def test_a_prepared_call_follows_new_tensors_and_their_alignment(variant, keys):
    for offset in (0, 0, 1, 1, 0):
        qkv, mask = padded_cache(keys, width=128, **BF16)
        qkv = [torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view(x.shape) for x in qkv]
        assert_attends(attention, *qkv, **mask)


def test_a_prepared_baseline_takes_any_stride_in_a_dimension_of_one():
    with kernelgate.override({"attention": "baseline"}):
        for _ in range(2):
            (q, k, v), _ = static_cache(1, 300, None, False, batch=1, **BF16)
            assert_attends(attention, q, k, v, causal=True)
            assert_attends(attention, q.as_strided(q.shape, (3, 64, 1, 1)), k, v, causal=True)


def test_a_graph_follows_the_lengths(variant):
    qkv, mask = static_cache(1, 2000, [2000, 2000], True, **BF16)
    attention(*qkv, **mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(*qkv, **mask)
    for lengths in ([1, 1999], [700, 0]):
        mask["lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_attends(lambda *_, **__: out, *qkv, **mask)


def test_it_compiles_as_one_graph(variant):
    torch.compiler.reset()
    compiled = torch.compile(lambda *qkv, **mask: attention(*qkv, **mask), fullgraph=True, dynamic=True)
    qkv, mask = static_cache(1, 900, [900, 31], True, **BF16)
    assert_attends(compiled, *qkv, causal=True, window=500, **mask)
