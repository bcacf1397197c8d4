"""The softmax variants, forced on, on a real GPU."""

import contextlib
import threading

import pytest
import torch

import kernelgate
from kernelgate.kernels import softmax
from kernelgate.trials import correctness, resources

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Widths in 16-bit elements. Between them they reach each kernel, with full and nearly empty threads.
WIDTHS = {
    "one_pass": [2, 1001, 4096],
    "warp": [2, 7, 16, 77, 197, 1024],
    "block": [1026, 5001, 32768],
    "cluster": [32770, 200019, 262143],
    "cluster_16": [131074, 524288],
    "two_pass": [32770, 100003],
}
ORDINARY = {"one_pass": 1001, "warp": 77, "block": 5001, "cluster": 50257, "cluster_16": 131081, "two_pass": 50257}
IN_CUDA = [variant for variant in WIDTHS if variant != "one_pass"]


def scores(variant, rows=6):
    return 3 * torch.randn(rows, ORDINARY[variant], device="cuda", dtype=torch.bfloat16)


def hostile(rows, cols, dtype):
    x = 3 * torch.randn(rows, cols, device="cuda", dtype=dtype)
    x[0], x[1, :-1], x[2, cols // 2 :] = -torch.inf, -torch.inf, torch.finfo(dtype).min
    x[3, -1], x[4, 0], x[5, 0], x[6, -1] = torch.nan, torch.inf, 30, 30
    return x


def for_reference(*tensors):
    """Small ones go to the CPU: racecheck is slow on torch's own reductions, and finds hazards in them."""
    return [tensor.detach().cpu() if tensor.numel() < 2**20 else tensor.detach() for tensor in tensors]


def assert_softmax(y, x):
    y, x = for_reference(y, x)
    expected = torch.softmax(x.double(), -1).to(x.dtype)
    info = torch.finfo(x.dtype)
    torch.testing.assert_close(y, expected, rtol=max(info.eps, 2e-5), atol=info.tiny * info.eps, equal_nan=True)


def assert_gradient(dx, y, dy):
    dx, y, dy = for_reference(dx, y, dy)
    info, y, dy = torch.finfo(y.dtype), y.double(), dy.double()
    expected = y * (dy - (y * dy).sum(-1, keepdim=True))
    assert torch.equal(dx.isnan(), expected.isnan())
    # Where dy is close to the sum, the sum's own rounding is all that is left.
    allowed = info.eps * (expected.abs() + info.tiny) + 1e-5 * y
    assert not ((dx - expected).abs() > allowed).any()


def run_both_ways(variant, x):
    x.requires_grad_(variant in IN_CUDA)
    with kernelgate.override({"softmax": variant}):
        assert softmax.chosen(x) == variant
        y = softmax(x)
    assert_softmax(y, x)
    if x.requires_grad:
        dy = torch.randn_like(y)
        assert_gradient(*torch.autograd.grad(y, x, dy), y, dy)


@pytest.mark.parametrize(("variant", "cols"), [*ORDINARY.items(), ("warp", 7), ("warp", 16), ("warp", 197)])
def test_results_and_gradients_are_torchs_in_every_element(variant, cols):
    run_both_ways(variant, hostile(7, cols, torch.bfloat16))


@pytest.mark.parametrize("variant", WIDTHS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_on_large_inputs(variant, dtype):
    for cols in WIDTHS[variant]:
        run_both_ways(variant, hostile(9 + 2**20 // cols, cols * 2 // dtype.itemsize, dtype))


@pytest.mark.parametrize(
    ("variant", "widths"),
    [("warp", [*range(1, 140), *range(250, 270), *range(1015, 1025)]), ("block", range(2040, 2060))],
)
def test_a_large_run_of_widths_starts_rows_at_every_offset(variant, widths):
    for cols in widths:
        run_both_ways(variant, hostile(300, cols, torch.bfloat16))


@pytest.mark.parametrize("variant", ["cluster", "cluster_16"])
def test_a_large_input_is_fetched_ahead_up_to_its_very_end(variant):
    run_both_ways(variant, hostile(40, 131075, torch.bfloat16))


def test_a_large_row_takes_several_steps_for_each_warp():
    run_both_ways("two_pass", hostile(7, 9_000_001, torch.bfloat16))


@pytest.mark.parametrize("variant", WIDTHS)
def test_each_variant_passes_its_check_on_the_edge_cases_and_large_ones(variant):
    cases = [*softmax.spec.edge_cases, *(case for case in softmax.spec.cases if case["dtype"] == "float16")]
    device = torch.device("cuda:0")
    found = [correctness.check(softmax, variant, case, device, contextlib.nullcontext) for case in cases]
    assert [one for one in found if one["status"] not in ("right", "declined")] == []
    assert any(one["status"] == "right" for one in found)


@pytest.mark.parametrize("variant", WIDTHS)
def test_any_rank_stride_and_alignment(variant):
    flat, cols = scores(variant, 3).flatten(), ORDINARY[variant]
    two = flat[: 2 * cols]
    for x in (flat[1 : 2 * cols + 1].view(2, 1, -1), two.view(-1, 2).T, flat[:cols], flat[:cols].expand(2, -1)):
        run_both_ways(variant, x.detach())


@pytest.mark.parametrize("variant", IN_CUDA)
def test_a_gradient_may_be_misaligned_broadcast_or_infinite(variant):
    x = scores(variant, 2).requires_grad_()
    flat = torch.randn(x.numel() + 1, device="cuda", dtype=x.dtype)
    with kernelgate.override({"softmax": variant}):
        y = softmax(x)
    infinite = torch.randn_like(x)
    infinite[0, -1] = torch.inf
    for dy in (flat[1:].view_as(x), flat[: x.shape[1]].expand_as(x), infinite):
        assert_gradient(*torch.autograd.grad(y, x, dy, retain_graph=True), y, dy)


def test_second_derivatives_and_batched_gradients_are_torchs():
    x = torch.randn(3, 35, device="cuda", requires_grad=True)
    weights, many = torch.randn_like(x), torch.randn(2, 3, 35, device="cuda")

    def derivatives(y):
        batched = torch.autograd.grad(y, x, many, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(y, x, weights, create_graph=True)
        return batched, torch.autograd.grad(first.square().sum(), x)

    with kernelgate.override({"softmax": "warp"}):
        assert softmax.chosen(x) == "warp"
        torch.testing.assert_close(derivatives(softmax(x)), derivatives(x.softmax(-1)))


@pytest.mark.parametrize(("variant", "cols"), [*ORDINARY.items(), ("warp", 1001), ("two_pass", 2**31 + 9)])
@pytest.mark.usefixtures("room")
def test_past_two_billion_elements(variant, cols):
    x = torch.zeros(2**31 // cols + (3 if cols < 2**31 else 1), cols, device="cuda", dtype=torch.bfloat16)
    # Only the end counts, so that the reference can be small.
    x[-1, :-64] = -torch.inf
    x[-1, -64:].normal_()
    with kernelgate.override({"softmax": variant}):
        assert softmax.chosen(x) == variant
        y = softmax(x)
    assert_softmax(y[-1, -64:], x[-1, -64:])
    assert y[-1, :-64].max() == 0


@pytest.mark.parametrize("variant", WIDTHS)
def test_what_a_variant_cannot_do_is_left_to_the_baseline(variant):
    x = scores(variant)
    with kernelgate.override({"softmax": variant}):
        for args in ((x, 0), (x[:0],), (x.double(),), (x.cpu(),), (x[0, 0],)):
            assert softmax.chosen(*args) == "baseline"
        with torch.autocast("cuda"):
            assert softmax.chosen(x) == "baseline"


def test_vmap_is_left_to_the_baseline():
    x = scores("warp")
    with kernelgate.override({"softmax": "warp"}):
        assert_softmax(torch.vmap(softmax)(x), x)


@pytest.fixture(params=WIDTHS)
def forced(request):
    with kernelgate.override({"softmax": request.param}):
        yield scores(request.param, 2).requires_grad_(request.param in IN_CUDA)


def results(function, x, dy):
    y = function(x)
    return (y.detach(), *torch.autograd.grad(y, x, dy)) if x.requires_grad else (y,)


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_variants_compile_as_one_graph(forced, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: softmax(x), fullgraph=True, dynamic=dynamic, backend=backend)
    dy = torch.randn_like(forced)
    torch.testing.assert_close(results(compiled, forced, dy), results(softmax, forced, dy), rtol=0, atol=0)


def test_variants_are_captured_in_a_cuda_graph(forced):
    graph, dy = torch.cuda.CUDAGraph(), torch.randn_like(forced)
    # On a leaf of its own: a node that outlived this pass would tie the capture to the default stream.
    results(softmax, forced.detach().requires_grad_(forced.requires_grad), dy)
    with torch.cuda.graph(graph):
        captured = results(softmax, forced, dy)
    forced.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, results(softmax, forced, dy), rtol=0, atol=0)


def test_variants_run_on_a_new_threads_own_stream(forced):
    x = forced.detach()
    expected, found = softmax(x).cpu(), []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(softmax(x).cpu())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert torch.equal(found[0], expected)


def test_a_check_sees_the_kernel_of_a_launch_that_was_bound_before():
    softmax.function("warp")(x := scores("warp"))
    with resources.watch() as kernels:
        softmax.function("warp")(x)
    assert [(one["name"], one["registers"] > 0) for one in kernels] == [("softmax_narrow", True)]
