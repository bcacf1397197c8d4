"""What the kernels in CUDA C++ share: the headers in this folder, and loading."""

import functools
from pathlib import Path

import torch

from kernelgate.cuda.kernel import Kernel

ELEMENTS = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}  # as elements.cuh names them


@functools.cache
def load(source: Path, name: str, device: int, **defines: object) -> Kernel:
    return Kernel.from_file(source, name, device, defines)
