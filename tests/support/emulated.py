"""Runs the layers' CUDA C++ on the CPU: the same source, plans and arguments, with g++ in place of NVRTC.

It shows mistakes in arithmetic, indexing and barriers. It says nothing of speed, streams or the driver.
"""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import kernelgate
from kernelgate.cuda import compiler
from kernelgate.cuda.kernel import refillable
from kernelgate.kernels import _cuda, _layers, _norm, _rope
from kernelgate.kernels._activation import fused as gated
from kernelgate.kernels._launch import FLOATS, is_plain

ASM = re.compile(r'asm(?: volatile)?\("(?:\{[^"]*?; (?=cvt))?([\w.]+) [^"]*"\s*:+([^;]*)\);')
OPERAND = re.compile(r'"[=+]?[rfl]"')
FAULTS = {1: "an argument has the wrong size", 2: "the grid is invalid", 3: "threads part ways"}
FLAGS = "-std=c++17 -shared -fPIC -w -fno-gnu-unique -ffp-contract=off -U_FORTIFY_SOURCE"
FLAGS += " -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"

launched = []  # the kernels' names, in order


def as_call(statement):
    return f"{statement[1].replace('.', '_')}({OPERAND.sub('', statement[2]).replace(':', ',')});"


@functools.cache
def workspace():
    """A folder with the header precompiled, which halves the time of each build."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(Path(__file__).with_name("emulated_cuda.h"), folder.name)
    subprocess.run(["g++", *FLAGS.split(), "-c", "-x", "c++-header", header], check=True)
    return folder


@functools.cache
def library(source, defines):
    text = '#include "emulated_cuda.h"\n' + "".join(f"#define {name} {value}\n" for name, value in defines)
    text += ASM.sub(as_call, compiler.read(source))
    for name in re.findall(r"(\w+)\(const \w+ call, const \w+ shape\)", text):
        text += f"""extern "C" int run_{name}(unsigned blocks, unsigned threads, void** arguments, size_t* sizes) {{
            return emulator::launch({name}, blocks, threads, arguments, sizes); }}"""
    path = Path(workspace().name, f"{library.cache_info().misses}.so")
    command = ["g++", *FLAGS.split(), "-I", path.parent, "-o", path, "-x", "c++", "-"]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(path)


class Kernel:
    def __init__(self, source, name, device, **defines):
        self.name, self.recipe = name, (source, tuple(defines.items()))

    def blocks_at_once(self, threads):
        return 40

    def bound(self, blocks, threads, *args, early):
        fill, arguments = refillable(args)
        function = getattr(library(*self.recipe), f"run_{self.name}")
        sizes = (ctypes.c_size_t * 2)(*map(ctypes.sizeof, arguments._values))

        def run(*values):
            fill(*values)
            launched.append(self.name)
            fault = function(blocks, threads, ctypes.c_void_p(arguments.address), sizes)
            assert not fault, f"{self.name}: {FAULTS[fault]}"

        return run


@contextlib.contextmanager
def cpu_as_gpu():
    """The variants are forced on and take CPU tensors. New memory is full of NaN, so that a gap in an output shows."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    launched.clear()
    torch._C._set_deterministic_algorithms(True)
    try:
        with _loading(Kernel):
            yield torch.device("cpu")
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextlib.contextmanager
def only_compiling(arch):
    """The variants compile their kernels for a GPU that isn't here, and launch nothing. Gives the PTX of each."""
    programs = {}

    class Compiled(Kernel):
        def bound(self, *args, **options):
            source, defines = self.recipe
            if self.recipe not in programs:
                programs[self.recipe] = compiler.build(compiler.read(source), arch, dict(defines)).ptx
            return lambda *values: None

    with _loading(Compiled):
        yield programs.values()


@contextlib.contextmanager
def _loading(kernel):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cuda, "load", kernel)
        patch.setattr(torch.backends.mkldnn, "enabled", False)  # its GELU has another tail than torch's own
        for module in (_layers, _norm, _rope):
            patch.setattr(module, "holds_gpu_floats", lambda tensor: is_plain(tensor) and tensor.dtype in FLOATS)
        try:
            with kernelgate.override(dict.fromkeys(("rms_norm", "rope", "swiglu", "geglu"), "fused")):
                yield
        finally:
            for plans in (_norm.fused._forward_plan, _norm.fused._backward_plan, _rope.fused._plan, gated._plan):
                plans.cache_clear()
