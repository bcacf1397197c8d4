"""Sum: the op and its variants."""

from collections.abc import Callable

import torch

import kernelgate
from kernelgate.kernels._launch import holds_gpu_floats, is_ready, needs_grad, traceable
from kernelgate.kernels._sum import cases, shapes
from kernelgate.kernels._sum.shapes import FEW_LONG, MANY_LONG, MEDIUM, NARROW, SHORT, WHOLE, Dim


@kernelgate.op(
    cases=cases.timed(),
    edge_cases=cases.edges(),
    inputs=cases.inputs,
    bucket=cases.size_class,
    bytes=lambda rows, cols, dtype, dim=-1, **_: (rows * cols + (rows if dim else 1)) * getattr(torch, dtype).itemsize,
    needs_gpu=True,
)
def reduce_sum(x: torch.Tensor, dim: Dim = None) -> torch.Tensor:
    """`torch.sum(x, dim)`: added up in fp32, and the same on every run."""
    return torch.sum(x, dim)  # type: ignore[arg-type]


def _launch(x: torch.Tensor, whole: bool, variant: str) -> torch.Tensor:
    from kernelgate.kernels._sum.launch import launch  # only now, so that the op works without cuda-bindings

    return launch(x, whole, variant)


_sum = traceable("reduce_sum", _launch, lambda x, whole, variant: x.new_empty(() if whole else x.shape[:-1]))


def _add_variant(name: str, kinds: tuple[str, ...], requires: list[str]) -> None:
    def accepts(x: torch.Tensor, dim: Dim = None) -> bool:
        return (
            holds_gpu_floats(x)
            and x.is_contiguous()
            and shapes.kind(x, dim) in kinds
            and not needs_grad(x)
            and not torch.is_autocast_enabled("cuda")  # where torch's result is fp32
        )

    @reduce_sum.variant(name, requires=requires, accepts=accepts, packages=["cuda-bindings"])
    def variant(x: torch.Tensor, dim: Dim = None) -> torch.Tensor:
        return _sum(x, dim is None, name)

    def prepare(x: torch.Tensor, dim: Dim = None) -> Callable[..., torch.Tensor] | None:
        from kernelgate.kernels._sum.launch import planned

        return planned(name, x.shape, dim is None, x.dtype, x.get_device()) if is_ready(x) else None

    reduce_sum.preparers[name] = prepare


_TILES = ["groups.tile_reduce", "warp.shuffle"]
_CLUSTERS = ["groups.cluster_sync", "cluster.dsmem", "cluster.size_2", "cluster.size_4", "cluster.size_8"]

_add_variant("staged", (SHORT,), ["memory.cp_async"])
_add_variant("plain", (NARROW, MEDIUM, MANY_LONG, FEW_LONG, WHOLE), ["warp.shuffle"])
_add_variant("tree", (MANY_LONG, FEW_LONG, WHOLE), ["groups.tile_reduce"])  # its file has the others' tiles too
_add_variant("shuffle", (MANY_LONG, FEW_LONG, WHOLE), _TILES)
_add_variant("grid", (FEW_LONG, WHOLE), [*_TILES, "groups.grid_sync"])
_add_variant("cluster", (FEW_LONG,), [*_TILES, *_CLUSTERS])
