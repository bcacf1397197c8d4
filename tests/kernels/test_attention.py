"""Attention with no GPU: the baseline, what Dynamo makes of each path, and the Triton kernels."""

import functools
import itertools
import re

import pytest
import torch
from attending import assert_attends, draw, ids_of
from helpers import ROOT, SUPPORT

import kernelgate
from kernelgate.kernels import attention
from kernelgate.kernels._attention import banded, flex, masks, tiles
from kernelgate.trials.calls import Call

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (1, 9), (4, 9), (9, 4), (0, 3), (3, 0)])
def test_the_baseline_follows_the_definition_under_every_mask(queries, keys):
    kinds = [None, "shared", "shuffled"] if queries <= keys else [None]
    for causal, window, kind in itertools.product([False, True], [None, 1, 3, 10**10], kinds):
        q, k, v = draw(queries, keys, width=8, requires_grad=True)
        ids = kind and ids_of(kind, 2, keys)
        assert_attends(attention, q, k, v, causal=causal, window=window, documents=ids, scale=0.3)


def test_a_causal_window_ends_at_the_querys_own_position_counted_from_the_last_key():
    q, k, v = torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 5, 4), torch.eye(5)[None, None]
    assert attention(q, k, v, causal=True, window=2)[0, 0].tolist() == [[0, 0, 0.5, 0.5, 0], [0, 0, 0, 0.5, 0.5]]


def test_a_dense_mask_is_made_only_where_one_is_needed(monkeypatch):
    monkeypatch.setattr(masks, "dense", None)
    assert_attends(attention, *draw(7, 7), causal=True, window=7)
    assert_attends(attention, *draw(1, 50), causal=True, window=5)
    assert_attends(attention, *draw(9, 7), causal=True)


def test_a_repeated_ordinary_call_goes_straight_to_torch(monkeypatch):
    calls = [(draw(1, 9, dtype=torch.bfloat16), {"causal": True}), (draw(7, 7, groups=4), {"causal": True, "scale": 2})]
    for qkv, mask in calls:
        attention(*qkv, **mask)
    monkeypatch.setattr(masks, "Call", None)
    for qkv, mask in calls:
        assert_attends(attention, *map(torch.randn_like, qkv), **mask)


def test_a_prepared_call_keeps_no_value_of_a_tensor():
    qkv = draw(5, 5, groups=4)
    for scale in (0.5, 2.0):
        assert_attends(attention, *qkv, scale=torch.tensor(scale))


def test_under_autocast_the_types_may_differ():
    q, k, v = draw(5, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(q, k, v.bfloat16(), window=2).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(4, 5, 8)}, "q must be [batch, heads, length, width], not [4, 5, 8]"),
        ({"v": None}, "v must be a tensor, not a NoneType"),
        ({"k": torch.ones(2, 2, 6, 8, dtype=torch.int32)}, "k must be floating point, not torch.int32"),
        ({"v": torch.ones(2, 2, 6, 8).half()}, "v is torch.float16, and q is torch.float32"),
        ({"v": torch.ones(2, 2, 6, 8, device="meta")}, "v is on meta, and q on cpu"),
        ({"v": torch.ones(2, 2, 7, 8)}, "k and v must agree in batch, heads and length"),
        ({"q": torch.ones(2, 4, 5, 16)}, "q and k must agree in batch and width"),
        ({"q": torch.ones(2, 3, 5, 8)}, "the 3 heads of q must be a multiple of the 2 heads of k"),
        ({"window": 0}, "window must be a whole number, 1 or more, not 0"),
        ({"window": 2.5}, "window must be a whole number, 1 or more, not 2.5"),
        ({"documents": [0] * 6}, "documents must be a tensor of ids, not a list"),
        ({"documents": torch.zeros(6)}, "documents must hold integers, not torch.float32"),
        ({"documents": torch.arange(5)}, "documents must be [6] or [2, 6], an id for each key, not [5]"),
        ({"documents": torch.arange(6), "q": torch.ones(2, 4, 7, 8)}, "there are 7 queries and 6 keys"),
        ({"lengths": 3}, "lengths must be a tensor of counts, not a int"),
        ({"lengths": torch.ones(2)}, "lengths must hold integers, not torch.float32"),
        ({"lengths": torch.arange(3)}, "lengths must be [] or [2], the filled keys of each sequence, not [3]"),
        ({"lengths": torch.arange(2, device="meta")}, "lengths is on meta, and q on cpu"),
        ({"key_mask": torch.arange(6)}, "key_mask must hold booleans, not torch.int64"),
        ({"key_mask": torch.ones(2, 5, dtype=torch.bool)}, "key_mask must be [6] or [2, 6]"),
    ],
)
def test_a_wrong_call_is_named_whichever_variant_is_on(change, message):
    arguments = dict(zip("qkv", draw(5, 6, width=8), strict=True)) | change
    for variant in ("baseline", *attention.variants):
        with kernelgate.override({"attention": variant}), pytest.raises(ValueError, match=re.escape(message)):
            attention(**arguments)


def test_the_op_compiles_as_one_graph_with_symbolic_sizes():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *qkv, **mask: attention(*qkv, **mask), fullgraph=True, dynamic=True, backend="eager"
    )
    assert_attends(
        compiled, *draw(5, 20, requires_grad=True), causal=True, window=7, documents=ids_of("ordered", 2, 20)
    )


def test_the_triton_kernels_in_the_interpreter(project):
    program = """
        import torch
        from attending import assert_attends, assert_block_lists, draw, ids_of, plain_attention
        from gradients import batched_gradients
        from kernelgate.kernels._attention import backward, banded, forward, masks, tiles

        torch._C._set_deterministic_algorithms(True)  # which fills new tensors with NaN
        tiles.shared_limit = lambda device: 99999
        forward.CONFIGS, backward.CONFIGS = (tiles.Config(32, 16, 4, 2),), (tiles.Config(32, 32, 4, 2),)

        def attend(q, k, v, **mask):
            return banded.attend(masks.Call(q, k, v, **mask))

        for queries, keys, causal, window, kind in [
            (40, 130, False, 70, None),
            (50, 50, True, None, "huge"),
            (32, 160, False, None, "in pieces"),
            (20, 40, True, 20, "shuffled"),
            (20, 40, True, 30, "shared"),
        ]:
            batch = 2 if kind in ("huge", "shared") else 1
            qkv = draw(queries, keys, batch=batch, heads=2, groups=1, width=24, dtype=torch.half, requires_grad=True)
            assert_attends(attend, *qkv, causal=causal, window=window, documents=ids_of(kind, batch, keys))

        qkv = draw(4, 8, batch=1, heads=1, groups=1, width=16, dtype=torch.half, requires_grad=True)
        ours, right = (batched_gradients(function(*qkv).half(), qkv) for function in (attend, plain_attention))
        torch.testing.assert_close(ours, right, rtol=0.01, atol=0.01)

        q = torch.empty(1, 1, 768, 1)
        assert assert_block_lists(q, 768, True, 300, None, 128) == 0
        assert assert_block_lists(q, 1024, False, 400, None, 256) == 0
        assert assert_block_lists(q, 1024, True, None, ids_of("ordered", 1, 1024), 128) == 0
        for kind in (None, "in pieces"):
            assert_block_lists(q[:, :, :700], 1501, False, 900, ids_of(kind, 1, 1501), 128)
        print("right")
    """
    assert project.python(program, TRITON_INTERPRET="1", PYTHONPATH=f"{ROOT}:{SUPPORT}").stdout == "right\n"


@pytest.mark.parametrize(
    ("capability", "limit", "instruction"), [(90, 232448, "wgmma"), (100, 232448, "tcgen05"), (120, 101376, "mma.sync")]
)
def test_the_banded_kernels_compile_with_tma_and_fit_shared_memory(
    compile_for, monkeypatch, capability, limit, instruction
):
    kernels, (q, k, v) = compile_for(capability), draw(9, 9, width=128, dtype=torch.bfloat16, requires_grad=True)
    monkeypatch.setattr(tiles, "shared_limit", lambda device: limit)
    banded.attend(masks.Call(q, k, v, documents=ids_of("ordered", 2, 9))).backward(q)
    for kernel in (kernels[name] for name in ("attend", "query_gradients", "key_gradients")):
        assert instruction in kernel.asm["ptx"] and "cp.async.bulk.tensor" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= limit


@pytest.mark.slow
def test_the_widest_backward_pass_fits_hopper(compile_for, monkeypatch):
    kernels, (q, k, v) = compile_for(90), draw(9, 9, width=256, dtype=torch.bfloat16, requires_grad=True)
    monkeypatch.setattr(tiles, "shared_limit", lambda device: 232448)
    banded.attend(masks.Call(q, k, v, documents=ids_of("ordered", 2, 9))).backward(q)
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= banded._WIDE_BACKWARD_BYTES
    assert kernels["key_gradients"].metadata.num_warps == 8


def test_the_block_lists_compile_for_a_gpu_without_tma(compile_for):
    kernels = compile_for(80)
    flex.build_mask(torch.device("cpu"), ids_of("ordered", 2, 9), 2, 9, 9, -9, 0, 128)
    assert ".target sm_80" in kernels["find_lists"].asm["ptx"]


def test_flex_is_traced_once_for_all_sizes_and_never_runs_unfused(monkeypatch):
    """Inductor and the block lists need a GPU. Unfused, FlexAttention goes by the mask function alone."""
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def bounds_only(q, ids, keys, low, high, rows):
        mask = [x.zero_() for x in flex._empty_mask(q.device, ids, len(q), q.shape[2], keys, low, high, rows)]
        return [*mask[:8], mask[8] + low, mask[9] + high, ids[:, keys - q.shape[2] :].clone(), ids]

    def attend(q, k, v, **mask):
        return flex.attend(masks.Call(q, k, v, **mask), "flex")

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=count))
    monkeypatch.setattr(flex, "block_mask", bounds_only)
    monkeypatch.setattr(flex, "_compiled", {})
    for batch, queries, keys, window in [(2, 130, 130, 50), (3, 140, 300, 1), (2, 260, 270, None)]:
        q, k, v = draw(queries, keys, batch=batch, width=16)
        assert_attends(attend, q, k, v, window=window, documents=ids_of("ordered", batch, keys), scale=0.3)
    assert len(graphs) == 1
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_attends(attend, *draw(130, 130, batch=1, width=16), documents=ids_of("huge", 1, 130), scale=0.3)
    assert len(graphs) == 2


@pytest.mark.parametrize("ids", ["int64[2x4000]", "int32[4000]", "int64[2x4000]:strides0x1"])
def test_a_recorded_call_is_given_documents_of_several_lengths(ids):
    line = f"recorded q=float32[2x1x4000x8] k=float32[2x1x4000x8] v=float32[2x1x4000x8] documents={ids}"
    documents = Call.make(attention, line, torch.device("cpu")).kwargs["documents"]
    assert (documents.diff() >= 0).all() and 1 < len(documents.unique()) < 40


def test_a_models_calls_fall_in_buckets_that_have_cases():
    def bucket(**case):
        return attention.bucket(**attention.spec.inputs(torch.device("meta"), **case))

    covered = {bucket(**case) for case in attention.spec.cases}
    assert len(covered) == len(attention.spec.cases) - 1  # decoding has a large case and a small one
    assert bucket(batch=32, queries=1, keys=4096, heads="32/8x128", static="key_mask") in covered
    for mask in ({}, {"window": 4096}, {"ids": "int32"}, {"keys": 20000}):
        assert bucket(batch=1, queries=8192, heads="32/8x128", transposed=True, grad=True, **mask) in covered
        assert bucket(batch=16, queries=1000, heads="12/12x64", **mask) in covered
        assert bucket(batch=64, queries=1, heads="32/32x128", **mask) not in covered
        assert bucket(batch=4, queries=2048, heads="4/1x256", grad=True, **mask) in covered
    assert bucket(batch=1, queries=4096, heads="16/8x256", window=1024) in covered
    assert bucket(batch=1, queries=512, heads="32/8x128", transposed=True) in covered
