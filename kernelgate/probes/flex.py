"""FlexAttention's options.

It accepts a made-up option without complaint, and even copies it into the generated source. So an option counts only
if it changes the instructions that run, and the answer stays right.
"""

import functools
import re
from typing import Any, NamedTuple

from kernelgate.probes import inductor, support, triton_code
from kernelgate.probes.registry import Outcome, probe
from kernelgate.status import Status, Unanswerable

_SHAPE = (1, 2, 256, 64)
_BLOCK = 128
# Rounding the weights and the output to FP8 costs about 3%. No element can be held to that, so the whole output is.
_FP8_ERROR = 0.08


class Run(NamedTuple):
    right: bool
    instructions: tuple[str, ...]
    source: str


@probe("flex.block_sparse")
def block_sparse() -> Outcome:
    """Values in a block that the mask rules out are NaN, so the answer is right only if the block is never read."""
    if not _attend(()).right:
        return Outcome(Status.WRONG, "FlexAttention with a block mask gave the wrong answer")
    if not _attend((), poisoned=True).right:
        return Outcome(Status.EMULATED, "a block mask is applied correctly, but the masked blocks are still read")
    return Outcome(Status.SUPPORTED, "a block mask is applied correctly, and the masked blocks are never read")


@probe("flex.use_tma")
def use_tma() -> Outcome:
    return option("USE_TMA", "cp.async.bulk.tensor")


@probe("flex.prescale_qk")
def prescale_qk() -> Outcome:
    return option("PRESCALE_QK")


@probe("flex.fp8")
def fp8() -> Outcome:
    try:
        run = _attend((), fp8=True)
    except RuntimeError as error:
        if not (refusal := re.search(r"type fp8\w+ not supported in this architecture", str(error))):
            raise
        return support.unsupported("hardware", refusal[0])
    if not run.right:
        return Outcome(Status.WRONG, "FlexAttention on FP8 inputs gave the wrong answer")
    matrix = triton_code.matrix_instructions(" ".join(run.instructions))
    native = bool(matrix) and all(re.search(r"e4m3|kind::f8", instruction) for instruction in matrix)
    what = f"FlexAttention on FP8 inputs is right, with {', '.join(matrix) or 'no matrix instruction'}"
    return Outcome(Status.SUPPORTED if native else Status.EMULATED, what)


@probe("flex.flash_backend", packages=["flash-attn", "flash-attn-4", "nvidia-cutlass-dsl"])
def flash_backend() -> Outcome:
    support.torch_on_gpu()
    from torch.nn.attention import flex_attention

    if "BACKEND" not in getattr(flex_attention, "FlexKernelOptions", dict).__annotations__:
        return Outcome(Status.ABSENT, "FlexAttention has no BACKEND option")
    support.need("flash_attn.cute", "the flash back end's library (flash_attn.cute)")
    try:
        run = _attend((("BACKEND", "FLASH"),))
    except RuntimeError as error:
        if "flash attention cannot be used" not in str(error):
            raise
        return support.unsupported("toolchain", support.first_line(error))
    if not run.right:
        return Outcome(Status.WRONG, 'BACKEND="FLASH" gave the wrong answer')
    if "flash_attn" not in run.source:
        return Outcome(Status.EMULATED, 'BACKEND="FLASH" was accepted, but another kernel ran')
    return Outcome(Status.SUPPORTED, 'BACKEND="FLASH" runs the flash kernel, and is right')


def option(name: str, instruction: str | None = None) -> Outcome:
    on = _attend(((name, True),))
    if not on.right:
        return Outcome(Status.WRONG, f"with {name}, FlexAttention gave the wrong answer")
    # Where the option is on by default, only turning it off shows its effect.
    if on.instructions == _attend(()).instructions == _attend(((name, False),)).instructions:
        return Outcome(Status.EMULATED, f"{name} is accepted, but the same instructions run with and without it")
    if instruction and not any(word.startswith(instruction) for word in on.instructions):
        return Outcome(Status.EMULATED, f"{name} is accepted and right, but the kernel has no {instruction}")
    effect = f"brings {instruction} into the kernel" if instruction else "changes the kernel's instructions"
    return Outcome(Status.SUPPORTED, f"{name} {effect}, and the answer is right")


@functools.cache
def _attend(options: tuple[tuple[str, Any], ...], poisoned: bool = False, fp8: bool = False) -> Run:
    """Compile from nothing and run, with each query seeing the earlier keys of the first block only."""
    torch = support.torch_on_gpu()
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def allowed(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (key < _BLOCK)

    q, k, v = (torch.randn(_SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    if fp8:  # whose matrix instructions may want the values by column
        q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v.mT.contiguous().mT))
    at = torch.arange(_SHAPE[2], device="cuda")
    scores = q.double() @ k.double().mT / _SHAPE[3] ** 0.5
    reference = scores.masked_fill(~allowed(0, 0, at[:, None], at[None]), -torch.inf).softmax(-1) @ v.double()
    if poisoned:
        v[:, :, _BLOCK:] = torch.nan
    mask = create_block_mask(allowed, None, None, _SHAPE[2], _SHAPE[2], device="cuda", BLOCK_SIZE=_BLOCK)

    with inductor.from_nothing() as work:
        out = torch.compile(flex_attention, fullgraph=True)(q, k, v, block_mask=mask, kernel_options=dict(options))
    if not work.ptx and ("BACKEND", "FLASH") not in options:
        raise Unanswerable("torch.compile left no PTX to read")
    if fp8:
        right = bool((out.double() - reference).norm() <= _FP8_ERROR * reference.norm())
    else:
        right = support.close(out, reference, 0.02)
    return Run(right, work.instructions, work.source)
