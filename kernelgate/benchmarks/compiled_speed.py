"""A chain of elementwise ops, each a pass over memory, against the one kernel that torch.compile makes of them."""

import functools
from collections.abc import Callable
from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark

_SIZE = 4096  # 64 MiB a tensor, so that the three don't fit in a GPU's L2
_CALLS = 16
_HEAD_START_CYCLES = 8_000_000  # about 4 ms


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
        return {name: functools.partial(_gpu_time, work) for name, work in variants.items()}
    return {name: sampling.wall(work, lambda: None) for name, work in variants.items()}


def _gpu_time(work: Callable[[], object]) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    # Calling a compiled function takes the host about as long as this kernel takes the GPU, so the host goes ahead.
    torch.cuda._sleep(_HEAD_START_CYCLES)
    work()
    start.record()
    for _ in range(_CALLS):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1e3 / _CALLS)
