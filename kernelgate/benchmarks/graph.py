"""Small kernels launched one by one, against a replay of the CUDA graph that holds them."""

from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark

_KERNELS = 256


@benchmark("stack.graph", case=f"{_KERNELS} small kernels", variants=("eager", "replay"))
def setup(device: Any) -> dict[str, Sampler]:
    import torch

    terms = torch.randint(1 << 20, (_KERNELS, 1024), device=device)
    rows, total = terms.unbind(), torch.zeros_like(terms[0])

    def eager() -> None:
        for row in rows:
            total.add_(row)

    def replay(keep: object = (terms, total)) -> None:  # the graph holds only their addresses
        graph.replay()

    eager()  # loads the kernel
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager()
    variants = {"eager": eager, "replay": replay}
    for name, work in variants.items():
        total.zero_()
        work()
        sampling.require(torch.equal(total, terms.sum(0)), f"the {name} kernels gave the wrong sum")
    return {name: sampling.wall(work, lambda: torch.cuda.synchronize(device)) for name, work in variants.items()}
