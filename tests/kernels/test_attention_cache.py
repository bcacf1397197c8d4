"""Attention on a static cache, with no GPU: the baseline, and the decoding kernels in the interpreter and compiled."""

import pytest
import torch
from attending import CACHES, assert_attends, ids_of, static_cache
from helpers import ROOT, SUPPORT

from kernelgate.kernels import attention
from kernelgate.kernels._attention import cache, masks, splitting
from kernelgate.trials.calls import Call

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")


@pytest.mark.parametrize(("queries", "keys", "lengths", "masked", "causal", "window"), CACHES)
def test_the_baseline_sees_only_what_is_filled_and_not_masked(queries, keys, lengths, masked, causal, window):
    qkv, mask = static_cache(queries, keys, lengths, masked, width=8, requires_grad=True)
    assert_attends(attention, *qkv, causal=causal, window=window, scale=0.3, **mask)


def test_the_last_query_stands_at_the_last_filled_key():
    q, k, v = torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 5, 4), torch.eye(5)[None, None]
    out = attention(q, k, v, causal=True, window=2, lengths=torch.tensor([3]))
    assert out[0, 0].tolist() == [[0.5, 0.5, 0, 0, 0], [0, 0.5, 0.5, 0, 0]]


def test_documents_combine_with_a_cache():
    qkv, mask = static_cache(4, 30, [30, 11], True, width=8)
    assert_attends(attention, *qkv, causal=True, documents=ids_of("ordered", 2, 30), **mask)


def test_it_compiles_as_one_graph_for_every_size():
    graphs = []
    torch.compiler.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(
        lambda *qkv, **mask: attention(*qkv, **mask), fullgraph=True, dynamic=True, backend=backend
    )
    for keys in (20, 33):
        qkv, mask = static_cache(1, keys, [keys, 7], True, batch=2, heads=6, groups=3)
        assert_attends(compiled, *qkv, causal=True, window=9, **mask)
    assert len(graphs) == 1


def test_the_decoding_kernels_in_the_interpreter(project):
    program = """
        import torch
        from attending import CACHES, assert_attends, padded_cache, static_cache
        from kernelgate.kernels._attention import cache, masks, splitting

        torch._C._set_deterministic_algorithms(True)  # which fills new tensors with NaN
        splitting.hardware = lambda device: (4, False)

        for queries, keys, lengths, masked, causal, window in CACHES:
            (q, k, v), mask = static_cache(queries, keys, lengths, masked, heads=6, width=24, dtype=torch.half)
            qkv = q.transpose(1, 2).contiguous().transpose(1, 2), k.mT.contiguous().mT, torch.cat([v, v], 3)[..., 24:]
            decode = lambda *qkv, **mask: cache.decode(masks.Call(*qkv, **mask))
            assert_attends(decode, *qkv, causal=causal, window=window, **mask)

        for sms in (1, 3):  # one split, and two
            splitting.hardware = lambda device: (sms, False)
            qkv, mask = padded_cache(1200, width=16, dtype=torch.half)
            assert_attends(cache.prepare(masks.Call(*qkv, **mask)), *qkv, **mask)
        print("right")
    """
    assert project.python(program, TRITON_INTERPRET="1", PYTHONPATH=f"{ROOT}:{SUPPORT}").stdout == "right\n"


@pytest.mark.parametrize(("capability", "queries", "width"), [(90, 1, 128), (90, 32, 256), (120, 32, 256)])
def test_they_compile_with_pipelined_loads_and_fit_shared_memory(compile_for, monkeypatch, capability, queries, width):
    kernels = compile_for(capability)
    monkeypatch.setattr(splitting, "hardware", lambda device: (132, True))
    qkv, mask = static_cache(queries, 128, [64, 9], True, width=width, dtype=torch.bfloat16)
    cache.decode(masks.Call(*qkv, **mask))
    split = kernels["attend_split"]
    assert "cp.async.cg" in split.asm["ptx"] and "mma" in split.asm["ptx"] and "join_splits" in kernels
    assert split.metadata.shared <= {90: 232448, 120: 101376}[capability]
    for kernel in kernels.values():
        assert kernel.metadata.launch_pdl
        assert kernel.asm["ptx"].index("griddepcontrol.wait") < kernel.asm["ptx"].index("ld.global")


@pytest.mark.parametrize(("planes", "tiles", "splits"), [(8, 9, 9), (8, 512, 49), (256, 64, 6), (4096, 64, 1)])
def test_the_splits_fill_whole_waves_of_blocks(monkeypatch, planes, tiles, splits):
    monkeypatch.setattr(
        splitting, "TUNING", splitting.Tuning(blocks_per_sm=3, wave_tiles=10, most_waves=4, most_splits=64)
    )
    assert splitting.count_splits(planes, tiles, 132) == splits


@pytest.mark.parametrize("lengths", ["int64[2]", "int8[]", "int32[2]:strides0"])
def test_a_recorded_call_is_given_a_cache_that_is_mostly_full(lengths):
    tensors = "q=float32[2x1x1x8] k=float32[2x1x100x8] v=float32[2x1x100x8] key_mask=bool[2x100]"
    given = Call.make(attention, f"recorded {tensors} lengths={lengths}", torch.device("cpu")).kwargs
    assert ((given["lengths"] >= 50) & (given["lengths"] <= 100)).all() and given["key_mask"][:, 12:].all()
