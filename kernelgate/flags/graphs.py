"""Calls that are captured in a CUDA graph. They pay no launch, so an op's flag may hold another answer for them.

That entry has the bucket's name and a suffix. It is there only if it differs from the bucket's, and may be "baseline".
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from kernelgate.flags import tracing

SUFFIX = " (captured)"
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

Function = Callable[..., Any]


def entry(bucket: str) -> str:
    return bucket_of(bucket) + SUFFIX


def bucket_of(name: str) -> str:
    return name.removesuffix(SUFFIX)


def is_entry(name: str | None) -> bool:
    return name is not None and name.endswith(SUFFIX)


def holds(pinned: str | None, name: str) -> bool:
    """Whether a pin to one bucket, or to all, bears on this name. A bucket's pin holds its captured calls too."""
    return pinned in (None, name, bucket_of(name))


def is_capturing() -> bool:
    torch = tracing.loaded_torch()
    return torch is not None and torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing()


def either(torch: Any, eager: Function, prepare: Callable[..., Function], baseline: Function | None) -> Function:
    """`eager`, except in a capture. There it is `baseline`, or with none, what `prepare` makes of the first call.

    A program's warm-up ran `eager`, so that first call may have to compile and load its kernels.
    """
    in_capture = torch._C._cuda_isCurrentStreamCapturing
    captured: Function

    def first(*args: Any, **kwargs: Any) -> Any:
        nonlocal captured
        since = torch.autograd._get_sequence_nr()
        with _relaxed():
            result = (function := prepare(args, kwargs))(*args, **kwargs)
        _relax_backward(torch, [result, args, kwargs], since)
        captured = function
        return result

    captured = baseline or first

    def call(*args: Any, **kwargs: Any) -> Any:
        function = captured if in_capture() else eager
        return function(*args, **kwargs) if kwargs else function(*args)

    call.stands_for = lambda: captured if in_capture() else eager  # type: ignore[attr-defined]  # for `Op.serving`
    return call


@contextlib.contextmanager
def _relaxed() -> Iterator[None]:
    """By default a capture forbids driver calls that it can't record, such as the allocation of a kernel's code."""
    before = _exchange_mode(_RELAXED)
    try:
        yield
    finally:
        _exchange_mode(before)


def _relax_backward(torch: Any, values: object, since: int) -> None:
    """The mode is each thread's own, and autograd's thread is the first to launch the backward kernels."""
    modes: list[int] = []

    def before(*_: object) -> None:
        modes.append(_exchange_mode(_RELAXED))

    def after(*_: object) -> None:
        _exchange_mode(modes.pop())

    waiting = [leaf.grad_fn for leaf in torch.utils._pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    seen = set()
    for step in waiting:
        if step is not None and step not in seen and step.next_functions and step._sequence_nr() >= since:
            seen.add(step)
            step.register_prehook(before)
            step.register_hook(after)
            waiting += [following for following, _ in step.next_functions]


def _exchange_mode(mode: int) -> int:
    import ctypes  # it stays out of `import kernelgate`

    value = ctypes.c_int(mode)
    ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(value))
    return value.value
