"""Triton. It falls back without a word where the GPU lacks an instruction, so the probes read the PTX."""

import contextvars
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelgate.probes import support, triton_code
from kernelgate.probes.dtype import Format
from kernelgate.probes.registry import Outcome, compiles, probe
from kernelgate.probes.torch import random_fp4
from kernelgate.probes.triton_code import Refused
from kernelgate.status import Status, Unanswerable

_SIZE, _TILE = 128, 64


@dataclass(frozen=True)
class Form:
    """What a feature's two probes share, so that the one that only compiles builds what the other runs."""

    subject: str
    kernel: str
    signature: Mapping[str, str]
    constants: Mapping[str, object]
    expect: tuple[str, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    module: str = "triton_kernels"

    def compile(self, arch: str) -> Outcome:
        triton_code.need_compiler()
        ptx = triton_code.build(self._load(), arch, self.signature, self.constants, **self.options)
        built = triton_code.judge(ptx, arch, self.expect)
        return Outcome(built.status, f"{self.subject} {built.reason}", built.details)

    def launch(self, grid: tuple[int, ...], *args: Any) -> str:
        return triton_code.ptx_of(lambda: self._load()[grid](*args, **self.constants, **self.options))

    def judge(self, right: bool, ptx: str) -> Outcome:
        if not right:
            return Outcome(Status.WRONG, f"{self.subject} gave the wrong answer")
        native, how = triton_code.uses(ptx, self.expect)
        return Outcome(Status.SUPPORTED if native else Status.EMULATED, f"{self.subject} runs correctly{how}")

    def _load(self) -> Any:
        return getattr(_module(f"{__package__}.{self.module}"), self.kernel)


def _feature(name: str, form: Form) -> Callable[[Callable[[Any, Form], Outcome]], None]:
    """Register both probes of a feature, given the one that runs."""

    def answer(ask: Callable[..., Outcome], *args: str) -> Outcome:
        try:
            return ask(*args)
        except Refused as refused:
            if refused.by_front_end:
                return Outcome(Status.ABSENT, f"Triton doesn't accept {form.subject}: {refused}")
            return refused.outcome()

    def register(run: Callable[[Any, Form], Outcome]) -> None:
        def on_gpu() -> Outcome:
            torch = support.torch_on_gpu()
            triton_code.need_compiler()
            return run(torch, form)

        probe(name)(functools.partial(answer, on_gpu))
        compiles(name, "triton")(functools.partial(answer, form.compile))

    return register


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:
        raise Refused(support.first_line(error).partition(" (/")[0], by_front_end=True) from error


def _scaled(subject: str, element: str, row_bytes: int) -> Form:
    signature = dict.fromkeys(("a", "b", "a_scales", "b_scales"), "*u8") | {"out": "*fp32"}
    constants = {"SIZE": _SIZE, "ROW_BYTES": row_bytes, "FORMAT": element}
    return Form(subject, "dot_scaled", signature, constants, ("block_scale",))


_FLOATS = {"x": "*fp32", "out": "*fp32"}
_HALVES = {"a": "*fp16", "b": "*fp16"}
_DESCRIPTORS = dict.fromkeys(("x", "out"), f"tensordesc<fp16[{_TILE}, {_TILE}]>")


@_feature("triton.kernel", Form("a Triton kernel", "double", _FLOATS, {"SIZE": _SIZE}))
def kernel(torch: Any, form: Form) -> Outcome:
    x = torch.randn(_SIZE, device="cuda")
    out = torch.full_like(x, torch.nan)
    ptx = form.launch((1,), x, out)
    return form.judge(torch.equal(out, 2 * x), ptx)


@_feature(
    "triton.tma",
    Form("a copy through tensor descriptors", "double_tiles", _DESCRIPTORS, {"TILE": _TILE}, ("cp.async.bulk.tensor",)),
)
def tma(torch: Any, form: Form) -> Outcome:
    descriptor = _module("triton.tools.tensor_descriptor").TensorDescriptor
    x = torch.randn(_SIZE, _SIZE, device="cuda", dtype=torch.float16)
    out = torch.full_like(x, torch.nan)
    tiles = [descriptor.from_tensor(matrix, [_TILE, _TILE]) for matrix in (x, out)]
    ptx = form.launch((_SIZE // _TILE,) * 2, *tiles)
    return form.judge(torch.equal(out, 2 * x), ptx)


@_feature(
    "triton.warp_specialize",
    Form(
        "a matmul loop with warp_specialize=True",
        "specialized_dot",
        _HALVES | {"out": "*fp16", "depth": "i32"},
        {"SIZE": _SIZE},
        ("setmaxnreg",),
        {"num_warps": 4, "num_stages": 2},  # Hopper's pass takes only four warps, and two stages fit every GPU
    ),
)
def warp_specialize(torch: Any, form: Form) -> Outcome:
    depth = 512  # enough steps for the loading warps to reuse their buffers
    a, b = torch.randn(2, _SIZE, depth, device="cuda", dtype=torch.float16)
    out = torch.full((_SIZE, _SIZE), torch.nan, device="cuda", dtype=torch.float16)

    def launch() -> str:
        scratch = triton_code.need_compiler().set_allocator  # descriptors made in a kernel need memory
        scratch(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        return form.launch((1, 1), a, b, out, depth)

    ptx = contextvars.copy_context().run(launch)  # Triton keeps its allocator in a context variable
    return form.judge(support.close(out, a.double() @ b.double().T, 2e-3), ptx)


@_feature("triton.tcgen05", Form("tl.dot", "dot", _HALVES | {"out": "*fp32"}, {"SIZE": _SIZE}, ("tcgen05.mma",)))
def tcgen05(torch: Any, form: Form) -> Outcome:
    a, b = torch.randn(2, _SIZE, _SIZE, device="cuda", dtype=torch.float16)
    out = torch.full((_SIZE, _SIZE), torch.nan, device="cuda")
    ptx = form.launch((1,), a, b, out)
    return form.judge(support.close(out, a.double() @ b.double(), 1e-3), ptx)


@_feature("triton.dot_scaled_fp4", _scaled("tl.dot_scaled on FP4", "e2m1", _SIZE // 2))
def dot_scaled_fp4(torch: Any, form: Form) -> Outcome:
    return _scaled_product(torch, form, *(random_fp4(torch, _SIZE, _SIZE) for _ in range(2)))


@_feature("triton.dot_scaled_fp6", _scaled("tl.dot_scaled on FP6", "e3m2", _SIZE))
def dot_scaled_fp6(torch: Any, form: Form) -> Outcome:
    """No release defines the packing yet. A block's sides are powers of two, which suggests a byte for each value."""
    magnitudes = torch.tensor(Format(3, 2).magnitudes(), dtype=torch.float64, device="cuda")
    table = torch.cat([magnitudes, -magnitudes])
    both = torch.randint(len(table), (2, _SIZE, _SIZE), device="cuda")
    outcome = _scaled_product(torch, form, *((codes.to(torch.uint8), table[codes]) for codes in both))
    if outcome.status == Status.WRONG:
        raise Unanswerable("tl.dot_scaled accepts e3m2, but is wrong, or packs it otherwise than a value to a byte")
    return outcome


@_feature(
    "triton.gluon",
    Form("a Gluon kernel with explicit layouts", "transpose", _FLOATS, {"SIZE": _TILE}, module="gluon_kernels"),
)
def gluon(torch: Any, form: Form) -> Outcome:
    return _transpose(torch, form, _TILE)


@_feature(
    "triton.block_pointers",
    Form("a kernel with tl.make_block_ptr", "transpose_blocks", _FLOATS, {"SIZE": 100, "TILE": _TILE}),
)
def block_pointers(torch: Any, form: Form) -> Outcome:
    return _transpose(torch, form, 100)  # not a whole number of tiles, so the boundary checks matter


def _transpose(torch: Any, form: Form, size: int) -> Outcome:
    x = torch.randn(size, size, device="cuda")
    out = torch.full_like(x, torch.nan)
    ptx = form.launch((-(-size // _TILE),) * 2, x, out)
    return form.judge(torch.equal(out, x.T), ptx)


def _scaled_product(torch: Any, form: Form, *operands: tuple[Any, Any]) -> Outcome:
    (a, a_values), (b, b_values) = operands
    scales = torch.randint(125, 130, (2, _SIZE, _SIZE // 32), dtype=torch.uint8, device="cuda")
    a_scale, b_scale = (2.0 ** (scales.double() - 127)).repeat_interleave(32, dim=-1)
    out = torch.full((_SIZE, _SIZE), torch.nan, device="cuda")
    ptx = form.launch((1,), a, b, *scales, out)
    return form.judge(support.close(out, (a_values * a_scale) @ (b_values * b_scale).T, 1e-3), ptx)
