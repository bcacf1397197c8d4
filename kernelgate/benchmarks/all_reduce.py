"""NCCL's all-reduce over every visible GPU."""

from collections.abc import Sequence
from typing import Any

from kernelgate.benchmarks import sampling
from kernelgate.benchmarks.registry import Sampler, benchmark

_MIB = 64


@benchmark("stack.all_reduce", case=f"fp32 sum, {_MIB} MiB a GPU", variants=("nccl",), gpus=2)
def setup(device: Any) -> dict[str, Sampler]:
    from kernelgate.cuda import nccl

    return {"nccl": over(nccl.two_or_more_gpus())}


def over(devices: Sequence[str]) -> Sampler:
    import torch

    from kernelgate.cuda import nccl

    ranks = nccl.Ranks(devices)
    # Small whole numbers add up exactly, in any order.
    sent = [torch.randint(1024, (_MIB << 18,), dtype=torch.float32, device=device) for device in devices]
    received = [torch.full_like(tensor, -1) for tensor in sent]
    ranks.all_reduce(sent, received)
    ranks.synchronize()
    expected = torch.stack([tensor.cpu() for tensor in sent]).sum(0)
    sampling.require(all(torch.equal(tensor.cpu(), expected) for tensor in received), "a rank has the wrong sum")
    return sampling.wall(lambda: ranks.all_reduce(sent, received), ranks.synchronize, calls=4)
