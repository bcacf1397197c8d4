"""The softmax variants, forced on, on a real GPU."""

import threading

import pytest
import torch

import kernelgate
from kernelgate.kernels import softmax

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
WIDTHS = {"one_pass": [1, 7, 128, 1001, 4096, 32768], "cluster": [8193, 16384, 50257, 131072, 262143, 262144]}


def assert_softmax(out, x):
    expected = torch.softmax(x.double(), -1).to(x.dtype)
    info = torch.finfo(x.dtype)
    torch.testing.assert_close(out, expected, rtol=max(info.eps, 2e-5), atol=info.tiny * info.eps, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("variant", "cols"), [(name, cols) for name, widths in WIDTHS.items() for cols in widths])
def test_softmax_matches_torch_in_every_element(variant, cols, dtype):
    x = 3 * torch.randn(19, cols, device="cuda", dtype=dtype)
    x[0], x[1, :-1], x[2, cols // 2 :] = -torch.inf, -torch.inf, torch.finfo(dtype).min
    x[3, -1], x[4, 0], x[5, 0], x[6, -1] = torch.nan, torch.inf, 30, 30
    with kernelgate.override({"softmax": variant}):
        assert softmax.chosen(x) == variant
        assert_softmax(softmax(x), x)


@pytest.mark.parametrize("variant", WIDTHS)
def test_softmax_takes_any_rank_stride_and_alignment(variant):
    flat = torch.randn(6 * 10000 + 1, device="cuda", dtype=torch.bfloat16)
    with kernelgate.override({"softmax": variant}):
        for x in (flat[1:].view(2, 3, -1), flat[:-1].view(-1, 6).T, flat[:10000], flat[:10000].expand(3, -1)):
            assert softmax.chosen(x) == variant
            assert_softmax(softmax(x), x)


@pytest.mark.parametrize(("variant", "cols"), [("one_pass", 4096), ("cluster", 131072)])
def test_softmax_past_two_billion_elements(variant, cols):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    x = torch.randn(2**31 // cols + 3, cols, device="cuda", dtype=torch.bfloat16)
    with kernelgate.override({"softmax": variant}):
        assert_softmax(softmax(x)[-6:], x[-6:])


@pytest.mark.parametrize("variant", WIDTHS)
def test_softmax_leaves_what_it_cannot_do_to_the_baseline(variant):
    x = torch.randn(4, 16384, device="cuda")
    with kernelgate.override({"softmax": variant}):
        for args in ((x, 0), (x[:0],), (x.double(),), (x.cpu(),), (x.clone().requires_grad_(),), (x[0, 0],)):
            assert softmax.chosen(*args) == "baseline"


@pytest.fixture(params=WIDTHS)
def forced(request):
    with kernelgate.override({"softmax": request.param}):
        yield torch.randn(64, 16384, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("dynamic", [False, True])
def test_variants_compile_as_one_graph(forced, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: softmax(x) * 2, fullgraph=True, dynamic=dynamic)
    assert torch.equal(compiled(forced), softmax(forced) * 2)


def test_variants_are_captured_in_a_cuda_graph(forced):
    graph = torch.cuda.CUDAGraph()
    softmax(forced)
    with torch.cuda.graph(graph):
        out = softmax(forced)
    forced.normal_()
    graph.replay()
    assert torch.equal(out, softmax(forced))


def test_variants_run_in_a_new_thread(forced):
    expected, results = softmax(forced).cpu(), []
    thread = threading.Thread(target=lambda: results.append(softmax(forced)))
    thread.start()
    thread.join()
    assert torch.equal(results[0].cpu(), expected)
