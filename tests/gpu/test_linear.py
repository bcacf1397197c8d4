"""The fused linear kernels, forced on, and the layers over them, on a real GPU."""

import contextlib
import threading

import pytest
import torch

import kernelgate
from kernelgate.kernels._linear import FP4Linear, FP6Linear, quantized_linear, wgmma
from kernelgate.kernels._linear.operands import pack, rounded
from kernelgate.kernels._quantize import Quantized, dequantize
from kernelgate.kernels._quantize.formats import FORMATS
from kernelgate.trials import correctness

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

DTYPES = [torch.bfloat16, torch.float16]
FUSED = ["streaming", "wgmma", "tiled"]


def operands(rows, features, cols, format, dtype=torch.bfloat16):
    x, weight, bias = (torch.randn(shape, device="cuda") for shape in ((rows, cols), (features, cols), features))
    return x.to(dtype), pack(weight / cols**0.5, format), bias.to(dtype)


def forced(variant, *args):
    with kernelgate.override({"quantized_linear": variant}):
        assert quantized_linear.chosen(*args) == variant
        return quantized_linear(*args)


def assert_linear(out, x, weight, bias=None):
    expected = x.double() @ dequantize(weight, torch.float32).double().T + (0 if bias is None else bias.double())
    eps = torch.finfo(x.dtype).eps
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.double(), expected, rtol=eps, atol=2 * eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("variant", FUSED)
def test_every_code_under_every_scale_is_decoded_exactly(variant, format, dtype):
    """A feature has one code and one scale, and a row picks one column. Sixteen features in turn share a scale."""
    form = FORMATS[format]
    scale, code = torch.cartesian_prod(torch.arange(256), torch.arange(1 << form.bits)).cuda().unbind(1)
    four = code * sum(1 << form.bits * i for i in range(4))
    data = torch.stack([four >> 8 * i for i in range(form.bits // 2)], 1).to(torch.uint8).repeat(1, 32)
    scales = scale.to(torch.uint8)[:, None].repeat(1, 128 // form.block)
    weight = Quantized(data, scales, format, 128, torch.ones((), device="cuda") if format == "nvfp4" else None)
    x = torch.eye(128, device="cuda", dtype=dtype)[::7]
    expected = dequantize(weight, dtype)[:, 0]
    expected = expected.where(expected.isfinite(), torch.nan)  # the other columns add infinity times zero
    out = forced(variant, x, weight, torch.zeros_like(expected))
    torch.testing.assert_close(out, expected.expand_as(out), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_streaming_matches_a_double_product(format, dtype):
    for shape in ((1, 1, 128), (8, 2500, 384), (9, 17, 16512), (16, 4500, 4224), (37, 100, 4130), (12, 2200, 2880)):
        x, weight, bias = operands(*shape, format, dtype)
        out = forced("streaming", x, weight, bias)
        assert_linear(out, x, weight, bias)
        assert torch.equal(out, forced("streaming", x, weight, bias))
        assert_linear(forced("streaming", x, weight), x, weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_wgmma_matches_a_double_product_with_every_tile(format, dtype):
    x, weight, bias = operands(300, 270, 1664, format, dtype)
    for config in wgmma.options(1664, format, torch.cuda.get_device_properties(0).shared_memory_per_block_optin):
        if config.splits in (1, 3):
            product = wgmma.planned(x.shape, 270, format, dtype, 0, config)
            assert_linear(out := product(x, weight, bias), x, weight, bias)
            assert torch.equal(out, product(x, weight, bias))
    for shape in ((17, 2, 128), (512, 4500, 384), (40, 130, 16512)):
        x, weight, _ = operands(*shape, format, dtype)
        assert_linear(forced("wgmma", x, weight), x, weight)


@pytest.mark.parametrize("variant", ["streaming", "wgmma"])
def test_a_launch_that_starts_early_sees_the_weight_and_the_input_that_were_just_written(variant):
    x, _, _ = operands(24, 1024, 1024, "mxfp4")
    masters = torch.randn(8, 1024, 1024, device="cuda", dtype=torch.bfloat16) / 32

    def chain(wait):
        y = x
        for master in masters:
            y = quantized_linear(quantized_linear(y, weight := pack(master, "mxfp4")), weight)
            wait()
        return y

    with kernelgate.override({"quantized_linear": variant, "quantize": "one_pass"}):
        expected = chain(torch.cuda.synchronize)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = chain(tuple)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize(("shape", "format"), [((1, 17, 1001), "mxfp6_e3m2"), ((300, 75, 520), "nvfp4")])
def test_tiled_takes_any_size(shape, format):
    args = operands(*shape, format)
    assert_linear(forced("tiled", *args), *args)


@pytest.mark.parametrize("variant", FUSED)
def test_any_rank_stride_and_alignment(variant):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    x, weight, bias = operands(18, 96, 256, "mxfp4")
    halved = weight._replace(data=weight.data[::2], scales=weight.scales[::2])
    moved = weight._replace(data=shifted(weight.data), scales=shifted(weight.scales))
    for args in ((x.view(2, 9, -1), weight, bias), (x.T.contiguous().T, halved, bias[::2])):
        assert_linear(forced(variant, *args), *args)
    if variant != "wgmma":
        assert_linear(forced(variant, x[0], weight, bias), x[0], weight, bias)
    assert_linear(forced(variant, shifted(x), moved, shifted(bias)), x, weight, bias)


@pytest.mark.parametrize("variant", FUSED)
@pytest.mark.usefixtures("room")
def test_a_weight_past_four_billion_bytes(variant):
    x, part, _ = operands(17, 1000, 8192, "mxfp4")
    weight = part._replace(data=part.data.repeat(1050, 1), scales=part.scales.repeat(1050, 1))
    assert_linear(forced(variant, x, weight)[:, -1000:], x, part)


@pytest.mark.usefixtures("room")
def test_an_input_and_an_output_past_two_billion_elements():
    x, weight, bias = operands(130, 256, 256, "mxfp4")
    assert_linear(forced("tiled", x.repeat(2**23 // 130 + 2, 1), weight, bias)[-130:], x, weight, bias)


@pytest.mark.parametrize("variant", [*FUSED, "block_scaled"])
def test_an_input_may_be_quantised_too(variant):
    """Before Blackwell, Triton emulates the block-scaled product."""
    x, weight, bias = operands(*((150, 200, 600) if variant == "block_scaled" else (20, 96, 256)), "mxfp4")
    assert_linear(forced(variant, x, weight, bias, True), rounded(x, "mxfp4"), weight, bias)


@pytest.mark.parametrize("variant", quantized_linear.variants)
def test_what_a_variant_cannot_do_is_left_to_the_baseline(variant):
    x, weight, bias = operands(20, 96, 128, "nvfp4" if variant == "scaled_mm" else "mxfp4", torch.float16)
    with kernelgate.override({"quantized_linear": variant}):
        assert quantized_linear.chosen(x, weight, bias, True) == variant
        assert (quantized_linear.chosen(x, weight, bias) == "baseline") == (variant in ("block_scaled", "scaled_mm"))
        for other in (x[:0], x.float(), x.clone().requires_grad_()):
            assert quantized_linear.chosen(other, weight, None, True) == "baseline"
            assert quantized_linear(other, weight, None, True).shape == (len(other), 96)
        with pytest.raises(ValueError, match="takes 128 input features"):
            quantized_linear(x[:, :64], weight, bias, True)
        with pytest.raises(ValueError, match="and the weight on cpu"):
            quantized_linear(x, weight.to("cpu"), bias, True)
        with pytest.raises(ValueError, match="and the bias on cpu"):
            quantized_linear(x, weight, bias.cpu(), True)


@pytest.mark.parametrize("variant", FUSED)
def test_the_trial_compiles_the_variant_and_finds_it_right(variant):
    spec, gpu = quantized_linear.spec, torch.device("cuda:0")
    found = [
        correctness.check(quantized_linear, variant, case, gpu, contextlib.nullcontext)
        for case in (*spec.cases, *spec.edge_cases)
    ]
    assert {result["status"] for result in found} == {"right", "declined"}, found


@pytest.mark.parametrize("variant", FUSED)
def test_capture_in_a_cuda_graph_and_a_call_from_a_new_thread(variant):
    args, graph, results = operands(20, 96, 256, "mxfp4"), torch.cuda.CUDAGraph(), []
    forced(variant, *args)
    with torch.cuda.graph(graph):
        out = forced(variant, *args)
    args[0].normal_()
    graph.replay()
    thread = threading.Thread(target=lambda: results.append(forced(variant, *args)))
    thread.start()
    thread.join()
    assert_linear(out, *args)
    assert torch.equal(out, results[0])


@pytest.mark.parametrize(("variant", "dynamic"), [("streaming", True), ("wgmma", True), ("tiled", False)])
def test_a_layer_compiles_as_one_graph(variant, dynamic):
    layer = FP4Linear(256, 96, device="cuda", dtype=torch.bfloat16, format="nvfp4").requires_grad_(False)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    with kernelgate.override({"quantized_linear": variant}):
        for rows in (9, 11)[: 1 + dynamic]:
            x = torch.randn(2, rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            out = compiled(x)
            assert torch.equal(out, forced(variant, x.detach(), layer.quantized_weight(), layer.bias.detach()))
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, layer(x))))


@pytest.mark.parametrize("layer_type", [FP4Linear, FP6Linear])
def test_training_under_autocast_runs_the_fused_kernel(layer_type):
    layer = layer_type.from_linear(torch.nn.Linear(256, 96), trainable=True).cuda()
    x = torch.randn(6, 256, device="cuda", requires_grad=True)
    with kernelgate.override({"quantized_linear": "streaming"}), torch.autocast("cuda", torch.bfloat16):
        out = layer(x)
    weight = layer.quantized_weight()
    assert torch.equal(out, forced("streaming", x.detach().bfloat16(), weight, layer.bias.detach().bfloat16()))
    out.sum().backward()
    torch.testing.assert_close(x.grad, dequantize(weight, torch.float32).sum(0).expand_as(x), rtol=0.01, atol=0.01)
    torch.testing.assert_close(layer.weight.grad, x.detach().sum(0).expand(96, -1), rtol=0.01, atol=0.03)
    moved = layer.freeze().to("cpu", torch.float16).quantized_weight()
    assert torch.equal(moved.data, weight.data.cpu()) and torch.equal(moved.scales, weight.scales.cpu())
