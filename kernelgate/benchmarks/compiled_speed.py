"""A chain of elementwise ops, each a pass over memory, against the one kernel that torch.compile makes of them."""

import functools
from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark

_SIZE = 4096  # 64 MiB a tensor, so that the three don't fit in a GPU's L2


def _gate(x: Any, y: Any) -> Any:
    return (x.relu() * y + x) * 0.5


@benchmark("stack.compiled_speed", case=f"gated sum, fp32 {_SIZE}×{_SIZE}", variants=("eager", "compiled"), gpus=0)
def setup(device: Any) -> dict[str, Sampler]:
    import torch

    x, y = (torch.randn(_SIZE, _SIZE, device=device) for _ in range(2))
    compiled = torch.compile(_gate, fullgraph=True, dynamic=False)
    with sampling.cold_compiler():
        right = torch.allclose(compiled(x, y), _gate(x, y), 1e-4, 1e-5)
    sampling.require(right, "the compiled function gave the wrong answer")
    variants = {"eager": functools.partial(_gate, x, y), "compiled": functools.partial(compiled, x, y)}
    if device.type == "cuda":
        return {name: sampling.on_gpu(work, 16) for name, work in variants.items()}
    return {name: sampling.wall(work, lambda: None) for name, work in variants.items()}
