"""Conversion to FP8, FP6 and FP4 in hardware.

CUDA's headers convert in software where the instruction is missing, so compiling one proves nothing about the GPU.
"""

import contextlib
import itertools
from typing import NamedTuple

from kernelgate.probes import cuda_code, support
from kernelgate.probes.registry import Outcome, compiles, probe
from kernelgate.status import Status, Unanswerable


class Format(NamedTuple):
    exponent: int
    mantissa: int
    reserved: int = 0  # codes at the top that stand for infinity or NaN

    @property
    def name(self) -> str:
        return f"e{self.exponent}m{self.mantissa}"

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    def magnitudes(self) -> list[float]:
        """The value of each code whose sign bit is clear."""
        bias, steps = 2 ** (self.exponent - 1) - 1, 2**self.mantissa
        codes = (divmod(code, steps) for code in range(2 ** (self.bits - 1) - self.reserved))
        return [((power > 0) + step / steps) * 2.0 ** (max(power, 1) - bias) for power, step in codes]

    def encode(self, value: float) -> int:
        """Round to nearest, ties to even, and saturate."""
        magnitudes = self.magnitudes()
        code = min(range(len(magnitudes)), key=lambda code: (abs(magnitudes[code] - abs(value)), code % 2))
        return code | (value < 0) << (self.bits - 1)

    def samples(self) -> list[float]:
        """Every value, every tie and the points either side of it, and an overflow, with both signs."""
        magnitudes = self.magnitudes()
        points = [
            low + (high - low) * quarter / 4 for low, high in itertools.pairwise(magnitudes) for quarter in (1, 2, 3, 4)
        ]
        return [sign * point for point in (*points, 4 * magnitudes[-1]) for sign in (1, -1)]


FORMATS = {"fp8": (Format(4, 3, 1), Format(5, 2, 4)), "fp6": (Format(2, 3), Format(3, 2)), "fp4": (Format(2, 1),)}


@probe("dtype.fp8")
def fp8() -> Outcome:
    return _conversion("fp8")


@probe("dtype.fp6")
def fp6() -> Outcome:
    return _conversion("fp6")


@probe("dtype.fp4")
def fp4() -> Outcome:
    return _conversion("fp4")


@compiles("dtype.fp8", "nvrtc")
def fp8_compiles(arch: str) -> Outcome:
    return _assembly("fp8", arch)


@compiles("dtype.fp6", "nvrtc")
def fp6_compiles(arch: str) -> Outcome:
    return _assembly("fp6", arch)


@compiles("dtype.fp4", "nvrtc")
def fp4_compiles(arch: str) -> Outcome:
    return _assembly("fp4", arch)


def defines(form: Format, *, native: bool) -> dict[str, object]:
    return {
        "BITS": form.bits,
        "NATIVE": int(native),
        "PTX_TYPE": f'"{form.name}x2"',
        "FORMAT": f"__NV_{form.name.upper()}",
    }


def _conversion(family: str) -> Outcome:
    support.torch_on_gpu()
    support.need_nvrtc()
    from kernelgate.cuda.compiler import CompileError

    names = " and ".join(form.name for form in FORMATS[family])
    try:
        right = all(_converts(form, native=True) for form in FORMATS[family])
        return support.checked(right, f"the cvt instruction rounds every value and tie correctly to {names}")
    except CompileError as error:
        refused = support.refusal(error) or support.unsupported("toolchain", error)
    try:
        right = all(_converts(form, native=False) for form in FORMATS[family])
    except (CompileError, Unanswerable):
        return refused
    if not right:
        return Outcome(Status.WRONG, f"cuda_{family}.h doesn't round correctly to {names}")
    return Outcome(Status.EMULATED, f"cuda_{family}.h converts correctly, but in software ({refused.reason})")


def _converts(form: Format, *, native: bool) -> bool:
    torch = support.torch_on_gpu()
    kernel, _ = support.build("dtype.cu", "convert", headers=not native, **defines(form, native=native))
    samples = form.samples()
    codes = torch.full((len(samples),), -1, dtype=torch.int32, device="cuda")
    kernel.launch(len(samples), 1, torch.tensor(samples, device="cuda"), codes)
    return bool(codes.tolist() == [form.encode(sample) for sample in samples])


def _assembly(family: str, arch: str) -> Outcome:
    def assemble(form: Format, *, native: bool) -> Outcome:
        expect = [f"cvt.rn.satfinite.{form.name}x2"] if native else []
        return cuda_code.assemble(support.source("dtype.cu"), arch, expect, defines=defines(form, native=native))

    outcomes = (assemble(form, native=True) for form in FORMATS[family])
    if (refused := next((outcome for outcome in outcomes if outcome.status != Status.COMPILES), None)) is None:
        names = " and ".join(form.name for form in FORMATS[family])
        return Outcome(Status.COMPILES, f"it builds for {arch}, with the cvt instruction for {names} in the PTX")
    with contextlib.suppress(Unanswerable):
        if all(assemble(form, native=False).status == Status.COMPILES for form in FORMATS[family]):
            return Outcome(Status.EMULATED, f"cuda_{family}.h builds for {arch}, but in software ({refused.reason})")
    return refused
