"""`generate` with a static cache, whose steps transformers compiles, or which are replayed from a CUDA graph."""

import contextlib
import copy
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from kernelgate.flags import lookup
from kernelgate.models import patching, running_ahead, sampling, windows

_THEIRS = ("past_key_values", "cache", "cache_implementation")  # with any of these the program has its own cache
_APPENDING = ("greedy_search", "sample")  # the other modes reorder or crop it
_LOOKS = 2  # a kernel's first launch may copy something to the GPU once and for all
_last = threading.local()  # its graph lends the next one its memory, of which each would otherwise reserve more


def static_cache(model: nn.Module, *, graphed: bool) -> list[patching.Patch]:
    """A graph holds the variants that have won, where a compiled step has the model's own code."""
    call, can_capture = threading.local(), dict[object, bool]()

    def generate(own: patching.Method, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call.is_ours = _leaves_the_cache_to_us(model, args, kwargs)
        try:
            if call.is_ours:
                ahead = running_ahead.arguments(model, kwargs) if graphed else {}
                args, kwargs = _asking_for_static(args, kwargs | ahead)
            return own(model, *args, **kwargs)
        finally:
            call.is_ours = False

    def step(own: patching.Method, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not getattr(call, "is_ours", False):
            return own(model, *args, **kwargs)
        if running_ahead.is_watched(model):  # a replay would call no hook
            return model
        return _Steps(model, can_capture, vars(call).setdefault("warm", {}))

    patches = [patching.wrap(model, "generate", generate)]
    return [*patches, patching.wrap(model, "get_compiled_call", step)] if graphed else patches


def is_cache(value: object) -> bool:
    """Its argument's name differs between releases of transformers."""
    return hasattr(value, "get_seq_length")


def _leaves_the_cache_to_us(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not sampling.is_plain_call(args, kwargs) or any(kwargs.get(name) is not None for name in _THEIRS):
        return False
    given = _given_config(args, kwargs)
    if not isinstance(given, sys.modules["transformers.generation.configuration_utils"].GenerationConfig | None):
        return False  # a model's own `generate` may take something else there
    config, _ = model._prepare_generation_config(**kwargs | {"generation_config": given})
    is_free = config.cache_implementation is None and config.use_cache and not config.return_dict_in_generate
    # A prompt's chunks would be taken for steps, which have one token each.
    return is_free and config.prefill_chunk_size is None and config.get_generation_mode() in _APPENDING


def _given_config(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("generation_config")


def _asking_for_static(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """transformers deprecates a setting that is given beside a configuration."""
    if (config := copy.copy(_given_config(args, kwargs))) is None:
        return args, kwargs | {"cache_implementation": "static"}
    config.cache_implementation = "static"
    return ((args[0], config), kwargs) if len(args) > 1 else (args, kwargs | {"generation_config": config})


class _Steps:
    """The decoding steps of one `generate`, which has a new cache: one warms up, the next is captured, the rest replay.

    That starts over once a sliding window is full.
    Warming up is left out if this thread has done it for these sizes. `warm` holds those, with the flags of that time.
    A failed capture can leave torch's allocator unusable. So the first step of each kind that a model makes is watched,
    and if it would wait for the GPU, none is captured.
    """

    def __init__(self, model: nn.Module, can_capture: dict[object, bool], warm: dict[object, object]) -> None:
        self._model, self._can_capture, self._warm, self._looks = model, can_capture, warm, Counter[object]()
        self._warm_for: object = None
        self._graph: Any = None
        self._inputs: dict[str, Any] = {}
        self._outputs: Any = None
        self._windows, self._full = windows.Windows([]), tuple[bool, ...]()

    def __call__(self, **inputs: Any) -> Any:
        if self._windows.full() != self._full:
            self._graph = self._warm_for = None
        leaves, structure = tree_flatten(inputs)
        form = [(one.shape, one.dtype, one.device) if isinstance(one, Tensor) else id(one) for one in leaves], structure
        if form != self._warm_for:
            return self._prepare(inputs, form) if self._graph is None else self._model(**inputs)
        if self._graph is None:
            self._inputs = tree_map_only(Tensor, Tensor.clone, inputs)
            lender = vars(_last).get(device := str(self._model.device))
            self._graph, self._outputs = _capture(lambda: self._step(self._inputs), device, lender)
            self._windows.count(-1)  # a capture computes nothing
            vars(_last)[device] = self._graph
        for kept, given in zip(tree_leaves(self._inputs), leaves, strict=True):
            if isinstance(given, Tensor):
                kept.copy_(given)
        self._graph.replay()
        self._windows.count(1)
        return tree_map_only(Tensor, Tensor.clone, self._outputs)

    def _prepare(self, inputs: dict[str, Any], form: object) -> Any:
        layers = getattr(next(filter(is_cache, inputs.values()), None), "layers", [None])
        self._windows = windows.Windows(layers)
        self._full = self._windows.full()
        kind = self._model.training, self._full, *(name for name, value in inputs.items() if value is not None)
        # Other layers may keep anything in Python.
        is_known = all(type(layer).__name__ == "StaticLayer" or windows.is_one(layer) for layer in layers)
        if not is_known or self._can_capture.get(kind) is False:
            return self._model(**inputs)
        if kind not in self._can_capture:
            with _Waits() as waits:  # type: ignore[no-untyped-call]
                outputs = self._step(inputs)
            self._looks[kind] += 1
            if not waits.found or self._looks[kind] == _LOOKS:
                self._can_capture[kind] = not (waits.found or self._windows.was_read)
            return outputs
        self._warm_for, self._inputs = form, inputs  # the form has their ids
        tensors = (*(one for one in tree_leaves(inputs) if isinstance(one, Tensor)), layers[0].keys)
        sizes = kind, torch.is_autocast_enabled(), *((one.shape, one.dtype, one.device) for one in tensors)
        if self._warm.get(sizes) is lookup.version():
            return self(**inputs)
        self._warm[sizes] = lookup.version()
        with _on_capture_stream(str(self._model.device)):
            return self._step(inputs)

    def _step(self, inputs: dict[str, Any]) -> Any:
        with self._windows.step():
            return self._model(**inputs)


class _Waits(TorchDispatchMode):
    """Notes whether the host reads a tensor's values, or a tensor goes between devices."""

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled() and func.namespace == "aten":
            with self:  # ops then arrive whole, and `bool`, `where` or `to` would hide the part that waits
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = func(*args, **(kwargs or {}))
        tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, Tensor)]
        if "index" in func.__name__:  # only a mask makes its size depend on values
            reads = any(one.dtype == torch.bool for one in tree_leaves(args[1:]) if isinstance(one, Tensor))
        else:
            reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})
        copies = "copy" in func.__name__ and len({one.device for one in tensors}) > 1
        uploads = "lift_fresh" in func.__name__ and not result.is_cpu  # as `torch.tensor` does
        self.found |= reads or copies or uploads
        return result


def _capture(function: Callable[[], Any], device: str, lender: Any) -> tuple[Any, Any]:
    """`torch.cuda.graph` would also empty the allocator's cache, on each `generate`."""
    graph = torch.cuda.CUDAGraph()
    with _on_capture_stream(device):
        graph.capture_begin(pool=lender.pool() if lender else None, capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()


@contextlib.contextmanager
def _on_capture_stream(device: str) -> Iterator[None]:
    usual, stream = torch.cuda.current_stream(device), _stream(device, threading.get_ident())
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


@functools.lru_cache(maxsize=16)
def _stream(device: str, thread: int) -> torch.cuda.Stream:
    """Kept, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
