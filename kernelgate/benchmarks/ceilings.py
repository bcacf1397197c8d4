"""What the GPU can do at best, for ops to be held against: its bandwidth, and its matrix rate."""

from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark

_BYTES = 1 << 29
_SIZE = 8192


@benchmark("stack.copy", case=f"{_BYTES >> 20} MiB", variants=("torch",), work={"bytes": 2 * _BYTES})
def copy(device: Any) -> dict[str, Sampler]:
    import torch

    source = torch.randn(_BYTES // 4, device=device)
    target = torch.empty_like(source)
    sampling.require(torch.equal(target.copy_(source), source), "the copy differs from its source")
    return {"torch": sampling.on_gpu(lambda: target.copy_(source), 8)}


@benchmark("stack.matmul", case=f"bf16 {_SIZE}³", variants=("torch",), work={"flops": 2 * _SIZE**3})
def matmul(device: Any) -> dict[str, Sampler]:
    import torch

    a, b = (torch.randn(_SIZE, _SIZE, device=device, dtype=torch.bfloat16) for _ in range(2))
    out, rows = a @ b, a[:8].float() @ b.float()
    sampling.require((out[:8] - rows).abs().max() <= 0.01 * rows.abs().max(), "the product is wrong")
    return {"torch": sampling.on_gpu(lambda: torch.mm(a, b, out=out), 4)}
