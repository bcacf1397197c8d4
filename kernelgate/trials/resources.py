"""What some code uses: other ops, torch.compile, and kernels with their registers, spills and shared memory."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kernelgate.flags.ops import Op


@contextlib.contextmanager
def watch() -> Iterator[list[dict[str, Any]]]:
    """The list is filled when the block ends."""
    kernels: list[dict[str, Any]] = []
    with (
        _spy("triton.compiler.compiler", "CompiledKernel", "launch_metadata") as from_triton,
        _cuda_launches() as from_cuda,
    ):
        yield kernels
    for kernel in from_triton:
        spilled = 4 * kernel.n_spills  # Triton counts 32-bit words
        kernels.append(
            {
                "name": kernel.name,
                "toolchain": "triton",
                "registers": kernel.n_regs,
                "spill_bytes": spilled,
                "shared_bytes": kernel.metadata.shared,
            }
        )
    by_name = sorted(from_cuda, key=lambda kernel: kernel.name)
    kernels += [{"name": kernel.name, "toolchain": "nvrtc", **kernel.resources()} for kernel in by_name]


def ops_called() -> contextlib.AbstractContextManager[list[Any]]:
    return _spy(Op.__module__, "Op", "__call__")


def compiled_graphs() -> int:
    """How many torch.compile has made in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return int(counters["stats"]["unique_graphs"]) if counters is not None else 0


@contextlib.contextmanager
def _cuda_launches() -> Iterator[set[Any]]:
    try:
        from kernelgate.cuda.kernel import witnesses
    except ImportError:  # cuda-bindings is optional
        witnesses = []
    witnesses.append(set())
    try:
        yield witnesses[-1]
    finally:
        witnesses.pop()


@contextlib.contextmanager
def _spy(module: str, class_name: str, method: str) -> Iterator[list[Any]]:
    """The objects on which a method is called. Triton's own launch hooks don't hand over the kernel."""
    seen: list[Any] = []
    try:
        owner = getattr(importlib.import_module(module), class_name)
        original: Callable[..., Any] = getattr(owner, method)
    except (ImportError, AttributeError):
        yield seen
        return

    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(self is other for other in seen):
            seen.append(self)
        return original(self, *args, **kwargs)

    setattr(owner, method, noting)
    try:
        yield seen
    finally:
        setattr(owner, method, original)
