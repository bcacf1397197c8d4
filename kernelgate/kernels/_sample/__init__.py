"""Drawing a token from each row of logits: the op and its variants."""

from collections.abc import Callable

import torch

import kernelgate
from kernelgate.kernels._launch import holds_gpu_floats, is_plain, traceable
from kernelgate.kernels._sample import cases, plain
from kernelgate.kernels._topk.rows import Rows, as_rows

_MOST_WORDS = 2**22  # the weights, of 40 bits each, are summed in 64
_MOST_ROWS = 2**31 - 1  # a grid's limit


@kernelgate.op(
    cases=cases.CASES,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    reference=cases.reference,
    compare=cases.compare,
    fill=cases.fill,
    bytes=lambda rows, words, dtype, **_: rows * words * getattr(torch, dtype).itemsize,
    unbucketed=["uniform"],
    any_layout=True,
    needs_gpu=True,
)
def sample(
    logits: torch.Tensor,
    uniform: torch.Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> torch.Tensor:
    """The index of one token for each row of logits, picked by that row's number in `uniform`, from [0, 1).

    The tokens that top-k and then top-p keep share that range by their probabilities: the likeliest first, and equal
    ones in the order of their indices.
    """
    if (refusal := plain.refusal(logits, uniform, temperature, top_k, top_p)) is not None:
        raise refusal[0](refusal[1])
    return plain.sample(logits, uniform, temperature, top_k, top_p)


def _fits(
    logits: torch.Tensor,
    uniform: torch.Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> bool:
    return (
        plain.refusal(logits, uniform, temperature, top_k, top_p) is None
        and holds_gpu_floats(logits)
        and is_plain(uniform)
        and logits.shape[-1] <= _MOST_WORDS
        and 0 < uniform.numel() <= _MOST_ROWS
        and (temperature == 0 or 1e-30 < temperature < 1e30)  # it and its inverse are fp32
    )


def _planned(rows: Rows, clustered: bool) -> Callable[..., torch.Tensor]:
    from kernelgate.kernels._sample.radix import planned  # only now, so that the op works without cuda-bindings

    return planned(rows, clustered)


def _launch(
    logits: torch.Tensor, uniform: torch.Tensor, temperature: float, top_k: int, top_p: float, clustered: bool
) -> torch.Tensor:
    logits, rows = as_rows(logits)
    launch = _planned(rows, clustered)
    return launch(logits, uniform.float().contiguous(), temperature=temperature, top_k=top_k, top_p=top_p)


_draw = traceable("sample", _launch, lambda logits, uniform, *_: uniform.new_empty(uniform.shape, dtype=torch.int64))


def _add(name: str, requires: list[str], clustered: bool) -> None:
    @sample.variant(name, requires=requires, accepts=_fits, packages=["cuda-bindings"])
    def variant(
        logits: torch.Tensor,
        uniform: torch.Tensor,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> torch.Tensor:
        return _draw(logits, uniform, temperature, top_k or 0, top_p, clustered)

    def prepare(logits: torch.Tensor, uniform: torch.Tensor, **_: float | None) -> Callable[..., torch.Tensor] | None:
        is_ready = logits.is_contiguous() and uniform.is_contiguous() and uniform.dtype == torch.float32
        return _planned(as_rows(logits)[1], clustered) if is_ready else None

    sample.preparers[name] = prepare


_WARPS = ["warp.shuffle", "warp.redux"]
_add("block", _WARPS, clustered=False)
_add("cluster", [*_WARPS, "cluster.dsmem", "cluster.size_2", "cluster.size_4", "cluster.size_8"], clustered=True)
