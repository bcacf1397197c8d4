"""How long torch.compile takes over a small function, with nothing cached."""

import time
import types
from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark


def _normalise(x: Any, weight: Any) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


@benchmark("stack.compile_time", case="RMS norm, 64×256", variants=("cold",), gpus=0, slow=True)
def setup(device: Any) -> dict[str, Sampler]:
    import torch

    x, weight = torch.randn(64, 256, device=device), torch.randn(256, device=device)
    expected = _normalise(x.double(), weight.double()).float().cpu()

    def sample() -> float:
        # Dynamo keeps its work on the code object. A copy is new to it, with no reset to undo other benchmarks.
        function = types.FunctionType(_normalise.__code__.replace(), globals())
        with sampling.cold_compiler():
            start = time.perf_counter()
            result = torch.compile(function, fullgraph=True, dynamic=False)(x, weight).cpu()
            seconds = time.perf_counter() - start
        sampling.require(torch.allclose(result, expected, 1e-4, 1e-5), "the compiled function gave the wrong answer")
        return seconds * 1e6

    sample()  # pays for the imports
    return {"cold": sample}
