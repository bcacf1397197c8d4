"""The generations of tensor-core instructions. A newer GPU needn't have an older one's."""

from kernelgate.probes import support
from kernelgate.probes.cuda_code import Program
from kernelgate.probes.registry import Outcome, compiles, probe

_N, _K = 16, 64  # as in mma.cu
_THREADS = 128

_WMMA = Program("mma.cu", "wmma_product", "wmma.mma")
_SYNC = Program("mma.cu", "sync_product", "mma.sync")
_WGMMA = Program("mma.cu", "wgmma_product", "wgmma.mma_async")
_TCGEN05 = Program("mma.cu", "tcgen05_product", "tcgen05.mma")


@probe("mma.wmma")
def wmma() -> Outcome:
    return _multiplies(_WMMA, 64)


@probe("mma.sync")
def sync() -> Outcome:
    return _multiplies(_SYNC, 64)


@probe("mma.wgmma")
def wgmma() -> Outcome:
    return _multiplies(_WGMMA, 64)


@probe("mma.tcgen05")
def tcgen05() -> Outcome:
    return _multiplies(_TCGEN05, 128)


@compiles("mma.wmma", "nvrtc")
def wmma_compiles(arch: str) -> Outcome:
    return _WMMA.assemble(arch)


@compiles("mma.sync", "nvrtc")
def sync_compiles(arch: str) -> Outcome:
    return _SYNC.assemble(arch)


@compiles("mma.wgmma", "nvrtc")
def wgmma_compiles(arch: str) -> Outcome:
    return _WGMMA.assemble(arch)


@compiles("mma.tcgen05", "nvrtc")
def tcgen05_compiles(arch: str) -> Outcome:
    return _TCGEN05.assemble(arch)


def _multiplies(program: Program, rows: int) -> Outcome:
    torch = support.torch_on_gpu()
    kernel, ptx = program.load()
    a, b = (torch.randn(size, _K, dtype=torch.float16, device="cuda") for size in (rows, _N))
    product = torch.full((rows, _N), torch.nan, device="cuda")
    kernel.launch(1, _THREADS, a, b, product)
    right = support.close(product.cpu(), a.cpu().double() @ b.cpu().double().T, 1e-4)
    return program.judge(ptx, right, f"a {rows}×{_N}×{_K} fp16 product by {program.expect[0]} agreed with torch's")
