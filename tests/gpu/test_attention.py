"""Attention's variants, forced on, on a real GPU. A test that goes through Inductor has `compile` in its name."""

import contextlib
import threading

import pytest
import torch
from attending import assert_attends, assert_block_lists, draw, ids_of, plain_attention
from gradients import batched_gradients

import kernelgate
from kernelgate.kernels import attention
from kernelgate.kernels._attention import flex
from kernelgate.trials import correctness

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

HALF = {"device": "cuda", "dtype": torch.float16}
# Queries, keys, causal, window.
PLAIN = [(333, 333, True, None), (70, 333, False, None)]
BANDS = [*PLAIN, (1, 300, True, 77), (200, 517, True, None), (640, 640, True, 300), (300, 401, False, 150)]
BANDS += [(130, 130, False, 1), (130, 130, True, 10**10)]
IDS = ["ordered", "shared", "huge", "in pieces", "shuffled"]
EAGER = {"baseline": BANDS[2:4], "flash": BANDS, "cudnn": PLAIN, "efficient": PLAIN, "banded": BANDS}
SLOW_FLEX = [pytest.param(variant, marks=pytest.mark.slow) for variant in ("flex", "flex_tma")]


def forced(variant):
    def call(q, k, v, **mask):
        with kernelgate.override({"attention": variant}):
            assert attention.chosen(q, k, v, **mask) == variant
            return attention(q, k, v, **mask)

    return call


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def layouts(x):
    """Heads inside tokens, a slice of a wider projection, ragged rows, columns apart, misaligned, and broadcast."""
    width = x.shape[3]
    yield x.transpose(1, 2).contiguous().transpose(1, 2)
    yield torch.cat([x, x], 3)[..., width:]
    yield torch.cat([x, x[..., :1]], 3)[..., :width]
    yield x.mT.contiguous().mT
    yield misaligned(x)
    yield x[:1].expand_as(x)


@pytest.mark.parametrize("variant", EAGER)
def test_each_mask_gives_the_definitions_output_and_gradients(variant):
    for queries, keys, causal, window in EAGER[variant]:
        q, k, v = draw(queries, keys, requires_grad=True, **HALF)
        assert_attends(forced(variant), q, k, v, causal=causal, window=window, scale=0.1)


@pytest.mark.parametrize(("variant", "kind"), [("baseline", "ordered"), *(("banded", kind) for kind in IDS)])
def test_documents_combine_with_the_other_masks(variant, kind):
    for queries, keys, causal, window in [(900, 900, True, None), (333, 900, False, None), (333, 900, True, 200)]:
        q, k, v = draw(queries, keys, requires_grad=True, **HALF)
        ids = ids_of(kind, 2, keys, "cuda")
        assert_attends(forced(variant), q, k, v, causal=causal, window=window, documents=ids)


@pytest.mark.parametrize("width", [8, 80, 128, 256])
def test_the_banded_kernel_takes_any_width(width):
    q, k, v = draw(300, 300, width=width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    assert_attends(forced("banded"), q, k, v, causal=True, window=200)
    assert_attends(forced("banded"), q, k, v, documents=ids_of("ordered", 2, 300, "cuda"))


@pytest.mark.parametrize("width", [64, 256])
def test_a_banded_row_that_one_key_takes_gives_that_keys_value_exactly(width):
    q, k, v = (torch.randn(2, 2, 512, width, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    q *= 2**16
    best = (q.double() @ k.double().mT / width**0.5).topk(2)
    is_taken = best.values[..., 0] - best.values[..., 1] > 100
    expected = v.gather(2, best.indices[..., :1].expand_as(v))
    assert is_taken.float().mean() > 0.9
    assert torch.equal(forced("banded")(q, k, v, causal=False)[is_taken], expected[is_taken])


@pytest.mark.parametrize("variant", EAGER)
def test_any_stride_and_alignment(variant):
    q, k, v = draw(333, 333, requires_grad=True, **HALF)
    for strided in zip(layouts(q), layouts(k), layouts(v), strict=True):
        assert_attends(forced(variant), *strided, causal=True)


@pytest.mark.parametrize("dim", [0, 2, 3])
def test_banded_gradients_repeat_exactly_and_take_a_broadcast_upstream(dim):
    qkv = draw(333, 333, requires_grad=True, **HALF)
    out = forced("banded")(*qkv, window=100)
    upstream = torch.randn_like(out).narrow(dim, 0, 1).expand_as(out)
    first, second = (torch.autograd.grad(out, qkv, x, retain_graph=True) for x in (upstream, upstream.contiguous()))
    assert all(map(torch.equal, first, second))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("variant", ["baseline", "flash", "cudnn", "efficient"])
def test_an_incoming_gradient_may_change_its_layout_from_call_to_call(variant):
    q, k, v = (torch.randn(2, 4, 256, 64, **HALF).requires_grad_() for _ in range(3))
    upstream = torch.randn_like(q)
    for incoming in (upstream, *layouts(upstream)):
        expected = torch.autograd.grad(forced("banded")(q, k, v, causal=True), (q, k, v), incoming.contiguous())
        got = torch.autograd.grad(forced(variant)(q, k, v, causal=True), (q, k, v), incoming)
        torch.testing.assert_close(got, expected, rtol=2e-2, atol=2e-2)


def test_banded_gradients_may_be_batched():
    qkv = draw(64, 64, requires_grad=True, **HALF)
    ours, right = (batched_gradients(attend(*qkv).half(), qkv) for attend in (forced("banded"), plain_attention))
    torch.testing.assert_close(ours, right, rtol=0.01, atol=0.01)


def test_banded_gradients_refuse_a_second_derivative():
    q, k, v = draw(64, 64, requires_grad=True, **HALF)
    [gradient] = torch.autograd.grad(forced("banded")(q, k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize("variant", attention.variants)
def test_what_no_fused_kernel_takes_is_left_to_the_baseline(variant):
    odd = [draw(0, 200, **HALF), draw(200, 0, **HALF), draw(200, 150, **HALF), draw(200, 200, width=20, **HALF)]
    with kernelgate.override({"attention": variant}):
        for q, k, v in [*odd, draw(200, 200, device="cuda"), draw(200, 200, dtype=torch.float16)]:
            assert attention.chosen(q, k, v, causal=True) == "baseline"
            assert_attends(attention, q, k, v, causal=True)
        q, k, v = draw(200, 200, **HALF)
        with pytest.raises(ValueError, match="documents is on cpu, and q on cuda:0"):
            attention(q, k, v, documents=torch.zeros(200, dtype=torch.int64))
        with pytest.raises(ValueError, match="k and v must agree"):
            attention(q, k, v[:, :, 1:])


def assert_replays(function, q, k, v, **mask):
    function(q, k, v, **mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(q, k, v, **mask)
    flex._cached_mask.cache_clear()
    litter = [torch.zeros(16, device="cuda") for _ in range(200)]  # takes the place of whatever that freed
    q.normal_()
    if "documents" in mask:
        mask["documents"].copy_(ids_of("in pieces", 2, k.shape[2], "cuda"))
    graph.replay()
    assert_attends(lambda *_, **__: out, q, k, v, **mask)
    del litter


@pytest.mark.parametrize("variant", EAGER)
def test_a_cuda_graph_follows_new_values_and_ids(variant):
    q, k, v = draw(333, 333, **HALF)
    assert_replays(forced(variant), q, k, v, causal=True)
    if variant in ("baseline", "banded"):
        assert_replays(forced(variant), q, k, v, documents=ids_of("ordered", 2, 333, "cuda"))


@pytest.mark.parametrize("variant", EAGER)
def test_a_new_thread_and_another_stream(variant):
    q, k, v = draw(333, 333, **HALF)
    expected, stream, results = forced(variant)(q, k, v, causal=True), torch.cuda.Stream(), []
    torch.cuda.synchronize()

    def on_stream():
        with torch.cuda.stream(stream):
            results.append(forced(variant)(q, k, v, causal=True))

    for work in (lambda: results.append(forced(variant)(q, k, v, causal=True)), on_stream):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    torch.cuda.synchronize()
    assert [torch.equal(result, expected) for result in results] == [True, True]


def test_a_cached_block_mask_belongs_to_one_stream_and_outlives_inference_mode():
    q = torch.empty(1, 1, 512, 16, **HALF)
    with torch.inference_mode():
        first = flex.block_mask(q, None, 512, -99, 0, 128)
    assert flex.block_mask(q, None, 512, -99, 0, 128) is first and not any(x.is_inference() for x in first)
    with torch.cuda.stream(torch.cuda.Stream()):
        other = flex.block_mask(q, None, 512, -99, 0, 128)
    torch.cuda.synchronize()
    assert other is not first and all(map(torch.equal, first, other))


@pytest.mark.parametrize("kind", IDS)
def test_block_lists_cover_what_is_seen(kind):
    q = torch.empty(2, 1, 700, 16, **HALF)
    assert_block_lists(q, 1100, False, 600, ids_of(kind, 2, 1100, "cuda"), 128)


@pytest.mark.parametrize("variant", ["flash", "cudnn", "efficient", "banded"])
@pytest.mark.usefixtures("room")
def test_past_two_billion_elements(variant):
    q = torch.randn(1025, 64, 256, 128, **HALF)
    out = forced(variant)(q, q, q, causal=True, scale=0.02)[-1:]
    assert_attends(lambda *_, **__: out, q[-1:], q[-1:], q[-1:], causal=True, scale=0.02)


@pytest.mark.usefixtures("room")
def test_banded_gradients_past_two_billion_elements():
    q = torch.randn(1025, 64, 256, 128, **HALF)
    found = []
    for x in (q, q[-1:]):
        qkv = [x.detach().requires_grad_() for _ in range(3)]
        out = forced("banded")(*qkv, window=100, scale=0.02)
        found.append([gradient[-1].clone() for gradient in torch.autograd.grad(out, qkv, x)])
    assert all(map(torch.equal, *found))


def test_flex_compiles_once_for_all_lengths_and_windows():
    for number, (queries, keys, causal, window) in enumerate([(333, 333, True, None), *BANDS[3:]]):
        q, k, v = draw(queries + 1, keys + 1, batch=2 + number, requires_grad=True, **HALF)
        with torch.compiler.set_stance("fail_on_recompile") if number else contextlib.nullcontext():
            assert_attends(forced("flex"), q, k, v, causal=causal, window=window)


def test_compiled_flex_follows_ids_that_change_in_place():
    q, k, v = draw(384, 896, requires_grad=True, **HALF)
    ids = ids_of("ordered", 2, 896, "cuda")
    for kind in IDS:
        ids.data.copy_(ids_of(kind, 2, 896, "cuda"))  # which no version counter sees
        assert_attends(forced("flex"), q, k, v, causal=kind != "huge", window=700, documents=ids)


@pytest.mark.slow
def test_compiled_flex_in_a_cuda_graph():
    q, k, v = draw(333, 333, **HALF)
    with torch.inference_mode():
        assert_replays(forced("flex_tma"), q, k, v, window=100)
    assert_replays(forced("flex"), q, k, v, documents=ids_of("ordered", 2, 333, "cuda"))


@pytest.mark.slow
def test_compiled_flex_with_tma_takes_any_stride_and_alignment():
    q, k, v = draw(333, 333, **HALF)
    for strided in list(zip(layouts(q), layouts(k), layouts(v), strict=True))[1:]:
        assert_attends(forced("flex_tma"), *strided, window=100)


@pytest.mark.slow
@pytest.mark.usefixtures("room")
def test_compiled_flex_past_two_billion_elements():
    q = torch.randn(1025, 64, 256, 128, **HALF)
    forced("flex_tma")(q[:2], q[2:4], q[4:6], causal=True, scale=0.02)  # a graph with 32-bit offsets mustn't be reused
    out = forced("flex_tma")(q, q[:], q[:], causal=True, scale=0.02)[-1:]
    assert_attends(lambda *_, **__: out, q[-1:], q[-1:], q[-1:], causal=True, scale=0.02)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("variant", [*EAGER, pytest.param("flex", marks=pytest.mark.slow)])
def test_a_call_compiles_as_one_graph(variant, dynamic):
    q, k, v = draw(333, 333, requires_grad=True, **HALF)
    mask = {"causal": True}
    if variant not in ("cudnn", "efficient"):
        mask["window"] = 200
    if variant in ("baseline", "banded", "flex"):
        mask["documents"] = ids_of("ordered", 2, 333, "cuda")

    def model(q, k, v, **mask):
        assert attention.chosen(q, k, v, **mask) == variant
        return attention(q, k, v, **mask)

    torch.compiler.reset()
    with kernelgate.override({"attention": variant}):
        assert_attends(torch.compile(model, fullgraph=True, dynamic=dynamic), misaligned(q), k, v, **mask)


@pytest.mark.parametrize("variant", ["flash", "cudnn", "efficient", "banded", "split_keys", *SLOW_FLEX])
def test_each_variant_compiles_and_is_right_on_the_ops_own_cases(variant):
    gpu, cases = torch.device("cuda:0"), [*attention.spec.cases, *attention.spec.edge_cases]
    found = [correctness.check(attention, variant, case, gpu, contextlib.nullcontext) for case in cases]
    assert {result["status"] for result in found} - {"declined"} == {"right"}, found
