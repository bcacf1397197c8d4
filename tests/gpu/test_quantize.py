"""Quantising and dequantising on a real GPU, bit for bit against ml_dtypes."""

import contextlib
import threading

import pytest
import torch
import triton
import triton.language as tl

import kernelgate
from kernelgate.kernels import Quantized, dequantize, nvfp4_tensor_scale, quantize
from kernelgate.kernels._quantize.packing import divide
from kernelgate.status import Status
from kernelgate.trials import correctness

pytest.importorskip("ml_dtypes")

from narrow_floats import (
    DTYPES,
    KINDS,
    ODD_TENSOR_SCALES,
    assert_dequantized,
    assert_quantized,
    every_code,
    hard_values,
    scalar,
)


def forced(variant):
    return kernelgate.override({"quantize": variant, "dequantize": variant})


def assert_both_ways(x, format, unit=None, variant="one_pass"):
    with forced(variant):
        q = quantize(x, format, scalar(unit, "cuda"))
        assert quantize.chosen(x, format, q.tensor_scale) == dequantize.chosen(q, x.dtype) == variant
        assert_quantized(q.data, q.scales, x, format, unit)
        assert_dequantized(dequantize(q, x.dtype), q, x.dtype)


def round_trip(x, format="nvfp4"):
    q = quantize(x, format, nvfp4_tensor_scale(x) if format == "nvfp4" else None)
    return q, dequantize(q, x.dtype)


@pytest.mark.parametrize("variant", ["one_pass", "baseline"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "unit"), KINDS)
def test_every_tie_code_and_scale(format, unit, dtype, variant):
    assert_both_ways(hard_values(format, dtype, unit).cuda(), format, unit, variant)
    q = Quantized(*every_code(format, unit)).to("cuda")
    with forced(variant):
        assert_dequantized(dequantize(q, dtype), q, dtype)


@pytest.mark.parametrize("variant", ["one_pass", "baseline"])
@pytest.mark.parametrize("unit", ODD_TENSOR_SCALES)
def test_any_tensor_scale(unit, variant):
    assert_both_ways(hard_values("nvfp4", torch.float32, unit).cuda(), "nvfp4", unit, variant)


@triton.jit
def divide_all(sizes, divisors, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, divide(tl.load(sizes + at), tl.load(divisors + at)))


def test_division_agrees_with_fp32_at_each_tie_for_every_divisor_in_over_half_a_billion_tries():
    divisors = (torch.arange(2**23, device="cuda", dtype=torch.int32) + (127 << 23)).view(torch.float32)
    out = torch.empty_like(divisors)
    for tie in range(1, 32, 2):  # each tie of E2M1 and E4M3 is one of these times a power of two
        for step in range(-2, 3):
            sizes = ((divisors * tie).view(torch.int32) + step).view(torch.float32)
            divide_all[(len(out) // 1024,)](sizes, divisors, out)
            assert torch.equal((out - tie).sign(), (sizes / divisors - tie).sign())


@pytest.mark.parametrize(("format", "unit"), KINDS)
def test_ragged_rows(format, unit):
    for shape in ((1,), (700, 5), (3, 41, 49), (3, 9001)):
        assert_both_ways(torch.randn(shape, device="cuda"), format, unit)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2"])
def test_strided_misaligned_and_empty_tensors(format):
    flat = torch.randn(64 * 128 + 1, device="cuda", dtype=torch.bfloat16)
    for x in (flat[1:].view(2, 32, -1), flat[:-1].view(64, -1).T, flat[1::2], flat[:32].expand(3, -1)):
        assert_both_ways(x, format)
    with forced("one_pass"):
        q = quantize(flat[1:].view(64, -1), format)
        shifted = torch.cat([q.data[0, :1], q.data.flatten()])[1:].view_as(q.data)
        for odd in (q._replace(data=shifted), q._replace(data=q.data[::2], scales=q.scales[1::2])):
            assert_dequantized(dequantize(odd), odd, torch.bfloat16)
        for shape in ((0, 64), (5, 0)):
            assert dequantize(quantize(flat.new_empty(shape), format)).shape == shape


@pytest.mark.parametrize(
    ("format", "cols", "dtype"), [("mxfp6_e2m3", 4096, torch.bfloat16), ("nvfp4", 4099, torch.float32)]
)
@pytest.mark.usefixtures("room")
def test_past_two_billion_elements(format, cols, dtype):
    x = torch.randn(2**31 // cols + 3, cols, device="cuda", dtype=dtype)
    with forced("one_pass"):
        q = quantize(x, format)
        out = dequantize(q, dtype)
    end = q._replace(data=q.data[-6:], scales=q.scales[-6:])
    assert_quantized(end.data, end.scales, x[-6:], format)
    assert_dequantized(out[-6:], end, dtype)


@pytest.mark.parametrize(("variant", "dynamic"), [("one_pass", False), ("one_pass", True), ("baseline", False)])
def test_they_compile_as_one_graph_with_the_same_bits(variant, dynamic):
    x, unit = hard_values("nvfp4", torch.float32, 0.0137).cuda(), scalar(0.0137, "cuda")

    def both(x, unit):
        q = quantize(x, "nvfp4", unit)
        return q, dequantize(q, x.dtype)

    torch.compiler.reset()
    with forced(variant):
        q, out = torch.compile(both, fullgraph=True, dynamic=dynamic)(x, unit)
    assert_quantized(q.data, q.scales, x, "nvfp4", 0.0137)
    assert_dequantized(out, q, x.dtype)


@pytest.mark.parametrize("variant", ["one_pass", "baseline"])
@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
def test_they_are_captured_in_a_cuda_graph(format, variant):
    x, graph = torch.randn(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    with forced(variant):
        round_trip(x, format)
        with torch.cuda.graph(graph):
            q, out = round_trip(x, format)
    x.normal_(std=5)
    graph.replay()
    assert_quantized(q.data, q.scales, x, format, nvfp4_tensor_scale(x.cpu()).item() if format == "nvfp4" else None)
    assert_dequantized(out, q, x.dtype)


def test_they_run_in_a_new_thread():
    x, results = torch.randn(64, 256, device="cuda"), []
    with forced("one_pass"):
        thread = threading.Thread(target=lambda: results.extend(round_trip(x)))
        thread.start()
        thread.join()
    q, out = results
    assert_quantized(q.data, q.scales, x, "nvfp4", q.tensor_scale.item())
    assert_dequantized(out, q, x.dtype)


@pytest.mark.parametrize("op", [quantize, dequantize], ids=lambda op: op.name)
def test_a_trial_finds_the_compiled_kernels_right_on_every_case(op):
    for case in (*op.spec.cases, *op.spec.edge_cases):
        found = correctness.check(op, "one_pass", case, torch.device("cuda:0"), contextlib.nullcontext)
        assert found["status"] == Status.RIGHT, (case, found)
