"""The quantised linear layers and their op on the CPU; their kernels compiled, and run in Triton's interpreter."""

import copy
import io
import itertools
import re
import subprocess

import pytest
import torch
import triton
from helpers import ROOT, SUPPORT
from torch.nn.functional import linear
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelgate.cuda import compiler
from kernelgate.kernels._linear import (
    FP4Linear,
    FP6Linear,
    block_scaled,
    quantized_linear,
    scaled_mm,
    streaming,
    tiled,
    wgmma,
)
from kernelgate.kernels._linear.operands import pack, rounded
from kernelgate.kernels._quantize import Quantized, dequantize
from kernelgate.kernels._quantize.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:there are no flags")

SHARED_LIMITS = {80: 166912, 90: 232448, 100: 232448, 120: 101376}


def layer_type(format):
    return FP4Linear if FORMATS[format].bits == 4 else FP6Linear


def saved_and_read(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [("mxfp4", 4.25, 0.13), ("nvfp4", 4.5, 0.11), ("mxfp6_e2m3", 6.25, 0.035), ("mxfp6_e3m2", 6.25, 0.06)],
)
def test_a_layer_is_packed_and_close_to_the_one_it_came_from(format, bits, error):
    original, x = torch.nn.Linear(256, 64), torch.randn(4, 50, 256)
    torch.nn.init.normal_(original.weight, std=1e-3)  # too small for NVFP4 without its tensor scale
    layer = layer_type(format).from_linear(original, format)
    assert (layer(x) - original(x)).norm() / (original(x) - original.bias).norm() < error
    assert sum(b.nbytes for b in layer.buffers()) == 256 * 64 * bits / 8 + 4 * (format == "nvfp4")
    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    assert layer.bias.data_ptr() != original.bias.data_ptr()
    assert layer(x[:, :0]).shape == (4, 0, 64) and layer(x[0, 0]).shape == (64,)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_round_trips(format, trainable):
    def model(device):
        return torch.nn.Sequential(layer_type(format)(70, 9, device=device, format=format, trainable=trainable))

    first, second, x = model("cpu"), model("cpu"), torch.randn(3, 70)
    assert not torch.equal(second(x), first(x))
    second.load_state_dict(saved_and_read(first.state_dict()))
    assert torch.equal(second(x), first(x)) and torch.equal(copy.deepcopy(first)(x), first(x))
    third = model("meta")
    third.load_state_dict(first.state_dict(), assign=True)
    assert torch.equal(third(x), first(x))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("format", "features"), [("mxfp6_e3m2", 64), ("mxfp6_e2m3", 60), ("mxfp4", 64)])
def test_another_formats_state_is_refused_and_changes_nothing(format, features, strict):
    layer, x = FP6Linear(64, 8), torch.randn(64)
    before = layer(x)
    with pytest.raises(RuntimeError, match=f"saved as {format} with {features} input .* is mxfp6_e2m3 with 64"):
        layer.load_state_dict(layer_type(format)(features, 8, format=format).state_dict(), strict=strict)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    "cast", [lambda m: m.half(), lambda m: m.to("cpu", torch.bfloat16), lambda m: m.type(torch.float16)]
)
def test_a_cast_changes_the_bias_and_leaves_the_packed_weight_alone(cast):
    layer = FP4Linear(64, 8, format="nvfp4")
    before = copy.deepcopy(dict(layer.named_buffers()))
    cast(torch.nn.Sequential(layer))
    torch.testing.assert_close(dict(layer.named_buffers()), before, rtol=0, atol=0)
    assert layer.bias.itemsize == 2 and layer(torch.randn(64).to(layer.bias)).dtype == layer.bias.dtype
    assert all(buffer.is_meta for buffer in layer.to("meta", torch.float32).buffers())


@pytest.mark.parametrize("quantize_input", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_gradients_pass_straight_through_the_rounding(trainable, quantize_input):
    layer = FP4Linear(70, 9, trainable=trainable, quantize_input=quantize_input)
    x, grad = torch.randn(2, 3, 70, requires_grad=True), torch.randn(2, 3, 9)
    weight = dequantize(layer.quantized_weight(), torch.float32).requires_grad_()
    seen = (dequantize(pack(x, "mxfp4"), x.dtype) if quantize_input else x.detach()).requires_grad_()
    expected = linear(seen, weight, layer.bias).relu()
    wanted = torch.autograd.grad(expected, [seen, layer.bias, weight], grad)[: 2 + trainable]
    out = layer(x).relu_()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, [x, layer.bias, layer.weight][: 2 + trainable], grad), wanted)
    out = quantized_linear(x, layer.quantized_weight(), layer.bias, quantize_input).relu()
    torch.testing.assert_close(torch.autograd.grad(out, [x, layer.bias], grad), wanted[:2])


def test_a_trainable_layer_learns_and_can_be_frozen():
    torch.manual_seed(0)
    teacher, layer, x = torch.nn.Linear(64, 8), FP6Linear(64, 8, trainable=True), torch.randn(256, 64)
    for _ in range(60):
        layer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = (layer(x) - teacher(x).detach()).square().mean()
        loss.backward()
        layer.weight.data -= layer.weight.grad
        layer.bias.data -= layer.bias.grad
    assert loss < 0.002
    before, fresh = layer(x), FP6Linear(64, 8)
    fresh.load_state_dict(layer.freeze().state_dict())
    assert layer.weight is None and torch.equal(layer(x), before) and torch.equal(fresh(x), before)


def test_a_layer_compiles_as_one_graph_with_its_gradients():
    layer, x = FP4Linear(64, 8), torch.randn(5, 64, requires_grad=True)
    outputs = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(x), layer(x)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), [x, layer.bias])) for out in outputs])


def test_bad_arguments_are_named():
    x, weight = torch.randn(2, 64), pack(torch.randn(8, 64), "mxfp4")
    for args, message in [
        ((x.long(), weight), "x must be .* not torch.int64"),
        ((x, x), "must be a Quantized"),
        ((x, pack(x[0], "mxfp4")), "must be a matrix"),
        ((x[:, :60], weight), r"takes 64 input features, and x has shape \[2, 60\]"),
        ((x, weight._replace(format="mxfp6_e2m3")), "takes 48 bytes"),
        ((x.to("meta"), weight), "x is on meta, and the weight on cpu"),
        ((x, weight, torch.zeros(7)), r"8 output features, and the bias shape \[7\]"),
        ((x, weight, torch.zeros(8).half()), "the bias torch.float16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            quantized_linear(*args)
    with pytest.raises(ValueError, match="mxfp4 or nvfp4, not 'mxfp6_e2m3'"):
        FP4Linear(64, 8, format="mxfp6_e2m3")
    with pytest.raises(TypeError, match="not a ReLU"):
        FP6Linear.from_linear(torch.nn.ReLU())


@pytest.mark.parametrize(
    ("rows", "features", "cols", "quantize_input", "expected"),
    [
        (1, 14336, 4096, False, "few rows, 4 bits"),
        (48, 2880, 2880, True, "few rows, 4 bits"),
        (49, 4096, 4096, False, "some rows"),
        (513, 4096, 4096, False, "other"),
        (49, 512, 4096, False, "other"),
        (49, 4096, 4096, True, "many rows in mxfp4"),
        (17, 32768, 512, False, "other"),
        (1, 256, 16384, True, "other"),
    ],
)
def test_shapes_on_which_fusing_loses_share_no_bucket_with_its_cases(rows, features, cols, quantize_input, expected):
    parts = (torch.empty(features, cols // each, dtype=torch.uint8, device="meta") for each in (2, 32))
    x, weight = torch.empty(rows, cols, device="meta"), Quantized(*parts, "mxfp4", cols)
    assert quantized_linear.bucket(x, weight, None, quantize_input).endswith(f"| {expected}")


def test_the_tiled_kernel_in_the_interpreter(project):
    program = """
        import interpreter_masks, torch
        from kernelgate.kernels._linear import operands, quantized_linear, tiled
        from kernelgate.kernels._quantize.formats import FORMATS

        for format, bias in zip(FORMATS, [None, torch.randn(40).half()] * 2):
            x, weight = torch.randn(19, 150).half(), operands.pack(torch.randn(40, 150) / 12, format)
            weight.scales[3, 1], weight.scales[4] = 255, 0
            out = tiled.launch(x, weight, bias, tiled.Config(16, 32, 64, 4, 2))
            torch.testing.assert_close(out, quantized_linear(x, weight, bias), rtol=2e-3, atol=2e-3, equal_nan=True)
        print("right")
    """
    assert project.python(program, TRITON_INTERPRET="1", PYTHONPATH=f"{ROOT}:{SUPPORT}").stdout == "right\n"


def test_scales_reach_torchs_fp4_product_in_the_order_that_cublas_documents(monkeypatch):
    def values(data, scales):
        row, block = torch.arange(len(data))[:, None], torch.arange(data.shape[1] // 8)
        tile = row // 128 * -(-len(block) // 4) + block // 4
        found = scales.view(torch.uint8)[512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]
        return dequantize(Quantized(data.view(torch.uint8), found, "nvfp4", 2 * data.shape[1]), torch.float32)

    monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, sa, sb, out_dtype: values(a, sa) @ values(b.T, sb).T)
    x, weight = torch.randn(2, 70, 96).half(), pack(torch.randn(144, 96) / 10, "nvfp4")
    for bias in (None, torch.randn(144).half()):
        expected = linear(rounded(x.float(), "nvfp4"), dequantize(weight, torch.float32)) + (bias is not None and bias)
        torch.testing.assert_close(scaled_mm.launch(x, weight, bias), expected.half())


@pytest.mark.parametrize("limit", [101376, 166912, 232448])
@pytest.mark.parametrize("format", FORMATS)
def test_streaming_fits_shared_memory(format, limit):
    for rows in (1, 8, 9, 48):
        for features in (16, 4096, 14336, 128256):
            assert streaming.choose(rows, features, 4096, format, 132, limit).shared_bytes(format) <= limit


@pytest.mark.parametrize(
    ("capability", "format", "dtype", "instruction"),
    [
        (80, "nvfp4", torch.bfloat16, None),
        (90, "mxfp4", torch.bfloat16, None),
        (100, "mxfp6_e3m2", torch.bfloat16, None),
        (120, "mxfp6_e2m3", torch.float16, None),
        (100, "mxfp4", torch.float16, "cvt.rn.f16x2.e2m1x2"),
        (100, "mxfp6_e2m3", torch.float16, "cvt.rn.f16x2.e2m3x2"),
        (120, "nvfp4", torch.float16, "cvt.rn.f16x2.e2m1x2"),
        (120, "mxfp6_e3m2", torch.float16, "cvt.rn.f16x2.e3m2x2"),
    ],
)
def test_streaming_compiles(capability, format, dtype, instruction, tmp_path):
    config = streaming.choose(16, 14336, 4096 if capability == 90 else 2048, format, 132, SHARED_LIMITS[capability])
    defines = streaming.defines(config, format, dtype, instruction is not None, ragged=capability == 80)
    cubin, ptx = compiler.build(compiler.read(streaming.SOURCE), compiler.arch_for(*divmod(capability, 10)), defines)
    assert "mma.sync" in ptx and "cp.async" in ptx
    assert instruction in ptx if instruction else "f16x2.e" not in ptx
    if capability == 90:
        (tmp_path / "cubin").write_bytes(cubin)
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "cubin"], text=True)
        assert "LDGSTS" in sass and not re.search(r"LDGSTS.*\+UR|\bSTL\b", sass), "a misencoded copy, or a spill"


@pytest.mark.parametrize("format", FORMATS)
def test_wgmma_fits_shared_memory_and_gives_each_block_a_step(format):
    for rows, features, cols in itertools.product((17, 64, 200, 512), (2, 4096, 128256), (128, 640, 14336)):
        config = wgmma.choose(rows, features, cols, format, 132, SHARED_LIMITS[90])
        assert config.shared_bytes(format) <= SHARED_LIMITS[90] and config.splits <= cols // 128
    assert wgmma.choose(64, 4096, 14336, format, 132, SHARED_LIMITS[90]).splits > 1


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp6_e2m3", torch.float16)])
def test_wgmma_decodes_while_it_multiplies_with_its_largest_tile_in_registers(format, dtype, tmp_path):
    defines = wgmma.defines(max(wgmma.options(128, format, SHARED_LIMITS[90])), format, dtype)
    (tmp_path / "cubin").write_bytes(compiler.build(compiler.read(wgmma.SOURCE), "sm_90a", defines).cubin)
    sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "cubin"], text=True)
    assert (sass.count("HGMMA"), sass.count("DEPBAR.LE gsb0, 0x1"), sass.count("STL")) == (8, 2, 0)


def compiled_ptx(kernel, types, constants, capability, options):
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, name in enumerate(signature)
        if name not in {*constants, *kernel.do_not_specialize}
    }
    source = ASTSource(kernel, signature, constants, aligned)
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert binary.metadata.shared <= SHARED_LIMITS[capability]
    return binary.asm["ptx"]


@pytest.mark.parametrize(("capability", "format"), list(zip(SHARED_LIMITS, FORMATS, strict=True)))
def test_tiled_compiles(capability, format):
    form = FORMATS[format]
    c = tiled.choose(16, form.bits)
    types = dict.fromkeys(("x", "bias", "out"), "*bf16") | {"data": "*u8", "scales": "*u8", "tensor_scale": "*fp32"}
    constants = {"EXPONENT": form.exponent_bits, "MANTISSA": form.mantissa_bits, "BLOCK": form.block}
    constants |= {"ROWS": c.rows, "FEATURES": c.features, "COLS": c.cols}
    options = {"num_warps": c.warps, "num_stages": c.stages}
    assert "mma" in compiled_ptx(tiled.linear_tiles, types, constants, capability, options)


@pytest.mark.parametrize(("capability", "instruction"), [(100, "tcgen05.mma"), (120, "mma.sync")])
def test_the_block_scaled_product_compiles_to_the_native_instruction(capability, instruction):
    if capability == 120 and triton.__version__.startswith("3.5."):
        pytest.skip("Triton 3.5 emulates it")
    types = dict.fromkeys(("x", "x_scales", "data", "scales"), "*u8") | {"bias": "*bf16", "out": "*bf16"}
    constants = {"TILE": block_scaled.TILE, "STEP_BLOCKS": block_scaled.STEP_BLOCKS}
    ptx = compiled_ptx(block_scaled.linear_block_scaled, types, constants, capability, block_scaled.OPTIONS)
    assert any(instruction in line and "block_scale" in line for line in ptx.splitlines())
