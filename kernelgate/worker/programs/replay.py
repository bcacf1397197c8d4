"""One real call of a model, made again and again, with or without kernelgate."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from kernelgate import models

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Choices = Mapping[str, str] | None  # None is the model as the program has it
FLAGS: Choices = {"": ""}  # stands for those of the flags file


class Replay:
    """Inside `with`, it leaves the weights, buffers, gradients and torch's random numbers as they were."""

    def __init__(
        self,
        model: Module,
        call: Callable[..., Any],
        arguments: Arguments,
        *,
        generates: bool,
        backward: bool,
    ) -> None:
        self.model, self._call, self.generates, self._backward = model, call, generates, backward
        self.args, self.kwargs = arguments[0], {k: v for k, v in arguments[1].items() if k != "streamer"}
        self._parameters = list(model.parameters())
        self.device = self._parameters[0].device
        self.applied: models.Applied | None = None
        self._choices: Choices = None
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers() if not buffer.is_meta]
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> "Replay":
        gpus = list({one.device.index for one in self._parameters if one.is_cuda})
        self._restore.enter_context(torch.random.fork_rng(devices=gpus))
        self._restore.callback(self._set_gradients, [one.grad for one in self._parameters])
        self._restore.callback(self._reset)
        self._restore.callback(self.use, None)
        models.apply(self.model, {}).undo()  # the program may have applied kernelgate itself
        if self.generates:
            self._fix_length()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def use(self, choices: Choices) -> bool:
        """Gives whether that was a change."""
        if choices == self._choices:
            return False
        if self.applied:
            self.applied.undo()
        self.applied = self._choices = None
        if choices is not None:
            self.applied, self._choices = models.apply(self.model, None if choices is FLAGS else choices), choices
        return True

    def forward(self, seed: int = 0, **more: Any) -> Any:
        return self._prepared(seed, more)()

    def step(self, most_tokens: int | None = None) -> Callable[[], None]:
        """One step, ready to be measured: the forward pass, and the backward pass if the program has one."""
        is_cut = self.generates and most_tokens and most_tokens < self.kwargs["max_new_tokens"]
        forward = self._prepared(0, {"max_new_tokens": most_tokens} if is_cut else {})

        def step() -> None:
            output = forward()
            if self._backward and (ends := roots(output)):
                del output
                with torch.autocast(self.device.type, enabled=False):
                    torch.autograd.backward(ends, [torch.full_like(end, 1 / end.numel()) for end in ends])
            synchronize(self.model)

        synchronize(self.model)
        return step

    def seconds(self, most_tokens: int | None = None) -> float:
        step = self.step(most_tokens)
        began = time.perf_counter()
        step()
        return time.perf_counter() - began

    def _prepared(self, seed: int, more: dict[str, Any]) -> Callable[[], Any]:
        self._reset()
        torch.manual_seed(seed)
        args, kwargs = _copied((self.args, self.kwargs))
        return lambda: self._call(*args, **kwargs | more)

    def _reset(self) -> None:
        self._set_gradients([None] * len(self._parameters))
        torch.clear_autocast_cache()
        for buffer, saved in self._buffers:
            if buffer.shape == saved.shape and not torch.equal(buffer, saved):
                buffer.data.copy_(saved)

    def _set_gradients(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _fix_length(self) -> None:
        """Other sampled tokens could end the text elsewhere, and then the two sides wouldn't do the same work."""
        steps: list[None] = []

        def count(tokens: Tensor, scores: Tensor) -> Tensor:
            steps.append(None)
            return scores

        self.forward(logits_processor=[*(self.kwargs.get("logits_processor") or ()), count])
        self.kwargs |= {"max_new_tokens": len(steps), "eos_token_id": None, "stop_strings": None, "max_time": None}
        if self.kwargs.get("stopping_criteria"):  # with none, the host could run ahead as the program's can't
            self.kwargs["stopping_criteria"] = [lambda tokens, *_, **__: tokens.new_zeros(len(tokens)).bool()]


def with_static_cache(model: Module, generate: Callable[..., Any], arguments: Arguments) -> None:
    """Its attention calls differ from the program's own, and get a winner only if they are recorded too."""
    # If it can't be done, the choice's own trial says why.
    with contextlib.suppress(Exception), Replay(model, generate, arguments, generates=False, backward=False) as again:
        again.use({"cache": "graphed"})
        again.forward(disable_compile=True, logits_processor=None, stopping_criteria=None)


def tensors(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])


def roots(output: Any) -> list[Tensor]:
    """Where a backward pass starts: the loss, if the model gives one, or else all that it gives."""
    found = [tensor for tensor in tensors(output) if tensor.requires_grad]
    return [tensor for tensor in found if tensor.numel() == 1][:1] or found


def synchronize(model: Module) -> None:
    if torch.cuda.is_initialized():
        for device in {parameter.device for parameter in model.parameters() if parameter.is_cuda}:
            torch.cuda.synchronize(device)


def of_all_ranks(value: T) -> list[T]:
    """Every rank repeats the same calls, since they may hold collectives. So all must decide from the same figures."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [value] * distributed.get_world_size()
    with torch.inference_mode(False):
        distributed.all_gather_object(values, value)
    return values


def _copied(arguments: T) -> T:
    """A call may write to its arguments, as to a cache. No gradient may reach what made them."""
    memo: dict[int, Any] = {}
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            memo[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad)
        elif callable(leaf) or hasattr(leaf, "vocab_size"):  # modules, functions and tokenizers
            memo[id(leaf)] = leaf
    return copy.deepcopy(arguments, memo)
