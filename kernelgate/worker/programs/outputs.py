"""Whether a configuration keeps a model's outputs. They stay in this process's memory."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelgate import models
from kernelgate.protocol import LAYERS
from kernelgate.worker.programs.replay import Replay, of_all_ranks, tensors

TIMES = 4  # what two of torch's attention back ends differ by
_MOST_ELEMENTS, _MOST_TOKENS = 1 << 22, 16
_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


class Incomparable(Exception):
    pass


class Drift(NamedTuple):
    error: float
    limit: float


class _Output(NamedTuple):
    values: Tensor  # a sample of them, on the CPU
    rounding: float
    rows: int


class Reference:
    """The outputs without kernelgate, and how far from them others may be."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._tokens = replay, list[Tensor]()
        # Two kernels draw different dropout masks from one seed. The other modules stay in training, which may
        # checkpoint or compile them, unless the outputs still follow the seed.
        self._in_eval = [module for module in replay.model.modules() if _has_dropout(module)]
        replay.use(None)
        self._wanted = self._outputs()
        noise, by_seed = (max(_errors(self._outputs(seed), self._wanted), default=0) for seed in (0, 1))
        if any(of_all_ranks(by_seed > TIMES * noise)):
            self._in_eval = list(replay.model.modules())
            self._wanted = self._outputs()
        if not self._wanted:
            raise Incomparable("the model gives no floating-point outputs that could be compared")
        # Atomic sums may differ by some roundings. More would pass for a difference between back ends.
        again = zip(_errors(self._outputs(), self._wanted), self._wanted, strict=True)
        is_unsteady = any(of_all_ranks(any(error > math.sqrt(one.rounding) for error, one in again)))
        self._limits = self._find_limits()
        replay.use(None)
        if is_unsteady or (drift := self.drift()).error > drift.limit:
            raise Incomparable("the model's outputs change from call to call, so they can't be compared")

    def drift(self) -> Drift:
        """Of the model as it is now, in the output that is nearest to its limit."""
        found = map(Drift, _errors(self._outputs(), self._wanted), self._limits)
        return max(of_all_ranks(max(found, key=_nearness)), key=_nearness)

    def _find_limits(self) -> list[float]:
        """Two back ends may agree by luck, or go unused. So no limit is below what one rounding gives.

        A loss is a mean over rows, whose errors mostly cancel.
        """
        replay, errors = self._replay, [[one.rounding * (one.rows > 1) for one in self._wanted]]
        is_eager = "sdpa" in models.offered(replay.model).get("attention", ())
        replay.use({"attention": "sdpa", LAYERS: "off"} if is_eager else None)
        with _uncompiled():
            found = list(self._by_back_end())
        errors += [_errors(other, found[0]) for other in found[1:]]
        largest = [max(filter(math.isfinite, column)) for column in zip(*errors, strict=True)]
        of_mean = max(largest) / math.sqrt(max(one.rows for one in self._wanted))
        floors = (max(of_mean, torch.finfo(one.values.dtype).eps) if one.rows == 1 else 0.0 for one in self._wanted)
        return [TIMES * max(pair) for pair in zip(largest, floors, strict=True)]

    def _by_back_end(self) -> Iterator[list[_Output]]:
        """Each fused one leaves to the others what it can't take, since a model's layers may make unlike calls."""
        firsts = range(len(_FUSED) if self._replay.device.type == "cuda" else 1)
        for order in ((), *(_FUSED[first:] + _FUSED[:first] for first in firsts)):
            back_ends = sdpa_kernel([*order, SDPBackend.MATH], set_priority=True)
            with contextlib.suppress(RuntimeError), back_ends, torch.no_grad():  # the plain one may run out of memory
                yield self._outputs()

    def _outputs(self, seed: int = 0) -> list[_Output]:
        replay = self._replay
        modes = [(module, module.training) for module in self._in_eval]
        for module, _ in modes:
            module.training = False
        try:
            found = self._scores(seed) if replay.generates else tensors(replay.forward(seed))
            return [self._sampled(tensor) for tensor in found if tensor.is_floating_point() and tensor.numel()]
        finally:
            for module, mode in modes:
                module.training = mode

    def _scores(self, seed: int) -> list[Tensor]:
        """Of the first tokens. Each is forced to be the reference's likeliest, so that all sides see one text."""
        scores: list[Tensor] = []

        def force(_: Tensor, given: Tensor) -> Tensor:
            if len(self._tokens) == len(scores):
                self._tokens.append(given.argmax(-1, keepdim=True))
            scores.append(given.clone())
            return torch.full_like(given, -torch.inf).scatter_(-1, self._tokens[len(scores) - 1], 0.0)

        def is_enough(tokens: Tensor, *_: object, **__: object) -> Tensor:
            return tokens.new_full(tokens.shape[:1], len(scores) >= _MOST_TOKENS, dtype=torch.bool)

        self._replay.forward(seed, logits_processor=[force], stopping_criteria=[is_enough])
        return [torch.stack(scores)]

    def _sampled(self, tensor: Tensor) -> _Output:
        replay, tensor = self._replay, tensor.detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        rows = torch.arange(math.prod(tensor.shape[:-1]), device=tensor.device)
        mask = None if replay.generates else replay.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == tensor.shape[:-1]:  # what comes out for padding is arbitrary
            rows = rows[mask.flatten().to(rows.device) != 0]
        table = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
        values = table[rows[:: math.ceil(table.numel() / _MOST_ELEMENTS)]].cpu()
        dtypes = {tensor.dtype, *(one.dtype for one in replay.model.parameters() if one.dtype.itemsize > 1)}
        if torch.is_autocast_enabled(replay.device.type):
            dtypes.add(torch.get_autocast_dtype(replay.device.type))
        rounding = max(torch.finfo(dtype).eps / 2 for dtype in dtypes if dtype.is_floating_point)
        return _Output(values, rounding, 1 if tensor.numel() == 1 else max(len(rows), 2))


def _has_dropout(module: Module) -> bool:
    rates = (value for name, value in vars(module).items() if "dropout" in name and isinstance(value, float))
    return any(rates) or "Dropout" in type(module).__name__


def _errors(found: list[_Output], wanted: list[_Output]) -> list[float]:
    if [one.values.shape for one in found] != [one.values.shape for one in wanted]:
        return [math.inf] * len(wanted)
    return [_error(one.values.double(), other.values.double()) for one, other in zip(found, wanted, strict=True)]


def _error(found: Tensor, wanted: Tensor) -> float:
    """The norm of the difference, over the norm of what is wanted. Infinities and NaNs must be the same."""
    finite = wanted.isfinite()
    if not torch.allclose(found[~finite], wanted[~finite], equal_nan=True) or not found[finite].isfinite().all():
        return math.inf
    return float((found[finite] - wanted[finite]).norm() / wanted[finite].norm().clamp(min=1e-300))


def _nearness(drift: Drift) -> float:
    return drift.error / drift.limit


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    """A compiled graph would keep its back end."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
