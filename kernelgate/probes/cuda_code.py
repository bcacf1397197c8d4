"""Compiling CUDA C++ for a target, with no GPU or torch, and reading what the compiler made of it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelgate.probes import support
from kernelgate.probes.registry import Outcome
from kernelgate.status import Status

if TYPE_CHECKING:
    from kernelgate.cuda.kernel import Kernel


class Program:
    """One kernel of the probes' .cu files, and the instructions that show its feature.

    The kernel's name in capitals is defined, so that a file can leave out others that the target would refuse.
    """

    def __init__(self, file: str, name: str, *expect: str) -> None:
        self.file, self.name, self.expect = file, name, expect
        self.defines: dict[str, Any] = {name.upper(): 1}

    def assemble(self, arch: str, *, caveat: str = "") -> Outcome:
        outcome = assemble(support.source(self.file), arch, self.expect, defines=self.defines)
        if caveat and outcome.status == Status.COMPILES:
            return Outcome(outcome.status, f"{outcome.reason}; {caveat}")
        return outcome

    def load(self) -> tuple["Kernel", str]:
        return support.build(self.file, self.name, headers=True, **self.defines)

    def judge(self, ptx: str, right: bool, what: str) -> Outcome:
        if right and (lacking := missing(ptx, self.expect)):
            return Outcome(Status.EMULATED, f"{what}, but with no {' or '.join(lacking)} in the PTX")
        return support.checked(right, what)


def assemble(
    source: str,
    arch: str,
    expect: Sequence[str],
    *,
    defines: Mapping[str, object] | None = None,
    include: Sequence[Path] = (),
) -> Outcome:
    """Build machine code, with the stack's headers if it has any, and look for each expected string in the PTX."""
    support.need_nvrtc()
    from kernelgate.cuda import compiler, headers

    try:
        binary = compiler.build(source, arch, defines, [*include, *headers.folders()])
    except compiler.CompileError as error:
        headers.blame_missing_wheel(error)
        return support.refusal(error) or support.unsupported("toolchain", error)
    if not binary.cubin:
        return support.unsupported("toolchain", f"NVRTC makes no machine code for {arch}, so nothing checks the PTX")
    if lacking := missing(binary.ptx, expect):
        return Outcome(Status.EMULATED, f"it builds for {arch}, but with no {' or '.join(lacking)} in the PTX")
    seen = f", with {' and '.join(expect)} in the PTX" if expect else ""
    return Outcome(Status.COMPILES, f"it builds for {arch}{seen}")


def missing(ptx: str, expect: Sequence[str]) -> list[str]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.DOTALL)
    return [text for text in expect if text not in code]
