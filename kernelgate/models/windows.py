"""The layers of transformers' static cache that hold a sliding window.

Each counts its tokens in Python, which a replayed graph doesn't run. It writes in one way until its window is full, and
in another from then on, so each way needs a graph of its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_COUNT = "cumulative_length_int"
_READERS = ("get_seq_length", "get_mask_sizes")


def is_one(layer: object) -> bool:
    return type(layer).__name__ == "StaticSlidingWindowLayer" and hasattr(layer, _COUNT)


class Windows:
    """was_read: whether the model has asked for a count during `step`, which a graph would fix for ever."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = list(filter(is_one, layers))
        self._written: list[Any] = []
        self.was_read = False

    def full(self) -> tuple[bool, ...]:
        return tuple(getattr(layer, _COUNT) >= layer.max_cache_len for layer in self._layers)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around a step of one token."""
        self._written, self.was_read = [], False
        for layer in self._layers:
            layer.update = functools.partial(self._update, layer)
            vars(layer).update({name: functools.partial(self._read, getattr(layer, name)) for name in _READERS})
        try:
            yield
        finally:
            for layer in self._layers:
                for name in ("update", *_READERS):
                    delattr(layer, name)

    def count(self, steps: int) -> None:
        """Counts as the last `step` did, so many times."""
        for layer in self._written:
            vars(layer)[_COUNT] += steps

    def _update(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._written.append(layer)
        with _FilledOnDevice() if getattr(layer, _COUNT) >= layer.max_cache_len else contextlib.nullcontext():
            return type(layer).update(layer, *args, **kwargs)

    def _read(self, reader: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.was_read = True
        return reader(*args, **kwargs)


class _FilledOnDevice(TorchFunctionMode):
    """A full layer makes the index of its last key from a list, and a capture forbids that copy from the host."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and type(args[0]) is list and len(args[0]) == 1:
            return torch.full((1,), args[0][0], **kwargs or {})
        return func(*args, **kwargs or {})
