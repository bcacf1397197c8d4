"""What every bundled variant needs around its launch."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

R = TypeVar("R")

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
VECTOR_BYTES = 16  # a thread's widest access
PLANS = 4096  # launches that are kept for each kernel, with all but their addresses worked out

_STAY = contextlib.nullcontext()


def traceable(
    name: str, launch: Callable[..., R], fake: Callable[..., R], mutates: Sequence[str] = ()
) -> Callable[..., R]:
    """`launch`, seen as one operator by anything that records a graph.

    An eager call goes straight to it, since a trip through a custom operator costs more than the launch does.
    """
    operator = torch.library.custom_op(f"kernelgate::{name}", launch, mutates_args=mutates)
    operator.register_fake(fake)

    def run(*args: Any) -> R:
        if is_traced():
            return operator(*args)  # type: ignore[no-any-return]
        return launch(*args)

    return run


def is_traced() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def is_plain(tensor: object) -> bool:
    """Whether a kernel may work on its memory. Only torch knows what to do with a subclass, or under a transform."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        # A graph resolves a negated view on its way into an operator, and is never batched.
        and (torch.compiler.is_dynamo_compiling() or not (tensor.is_neg() or _is_batched(tensor)))
    )


def _is_batched(tensor: torch.Tensor) -> bool:
    """By `is_grads_batched`, which is no functorch transform."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def are_plain_gradients(*gradients: torch.Tensor) -> bool:
    """No `accepts` has seen them, and a plain forward pass may be followed by a batched backward one."""
    return torch.compiler.is_compiling() or all(map(is_plain, gradients))


def holds_gpu_floats(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cuda and tensor.dtype in FLOATS


def autocasting(tensor: torch.Tensor) -> bool:
    if not torch._C._is_any_autocast_enabled():
        return False
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def needs_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def any_needs_grad(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy at a 16-byte boundary. A traced graph can't know an address beforehand."""
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def allocator(
    device: int, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    """Makes empty tensors of one form, by default contiguous, in half the usual time. Inductor allocates this way.

    The quick way knows only the current GPU, and not that deterministic mode fills new memory.
    """
    shape = tuple(shape)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))) if strides is None else tuple(strides)
    slowly = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu" if device < 0 else device)
    if device < 0:
        return slowly
    guards: Any = torch._C._dynamo.guards
    quickly, current = guards._empty_strided_cuda, torch._C._cuda_getDevice
    fills = torch._C._get_deterministic_algorithms
    return lambda: quickly(shape, strides, dtype) if current() == device and not fills() else slowly()


@functools.cache
def can_start_early(device: int) -> bool:
    """Whether a kernel that begins with `await_inputs` can be set up while the one before it ends."""
    return device >= 0 and torch.cuda.get_device_capability(device) >= (9, 0)


def is_ready(*tensors: torch.Tensor | None) -> bool:
    """Whether a prepared launch can take these as they are: contiguous, aligned, and in need of no gradient."""
    return all(
        tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0 and not needs_grad(tensor))
        for tensor in tensors
    )


def need_context(tensor: torch.Tensor) -> None:
    """Encoding a TMA descriptor needs a current context, which a new thread lacks until this is called."""
    torch.cuda.set_device(tensor.get_device())


def on_device(tensor: torch.Tensor) -> Any:
    """Triton launches on the current GPU, whichever one its arguments are on. A CPU tensor changes nothing."""
    index = tensor.get_device()
    return _STAY if index < 0 or index == torch._C._cuda_getDevice() else torch.cuda.device(index)
