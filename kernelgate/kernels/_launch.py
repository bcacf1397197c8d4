"""What every bundled variant needs around its launch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

R = TypeVar("R")

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
VECTOR_BYTES = 16  # a thread's widest access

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


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy at a 16-byte boundary. A traced graph can't know an address beforehand."""
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def new_matrix(like: torch.Tensor, rows: int, cols: int, dtype: torch.dtype) -> torch.Tensor:
    """`like.new_empty`, in half the time where `like` is on the current GPU. Inductor allocates this way."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        guards: Any = torch._C._dynamo.guards
        return guards._empty_strided_cuda((rows, cols), (cols, 1), dtype)  # type: ignore[no-any-return]
    return like.new_empty(rows, cols, dtype=dtype)


def need_context(tensor: torch.Tensor) -> None:
    """Encoding a TMA descriptor needs a current context, which a new thread lacks until this is called."""
    torch.cuda.set_device(tensor.get_device())


def on_device(tensor: torch.Tensor) -> Any:
    """Triton launches on the current GPU, whichever one its arguments are on. A CPU tensor changes nothing."""
    index = tensor.get_device()
    return _STAY if index < 0 or index == torch._C._cuda_getDevice() else torch.cuda.device(index)
