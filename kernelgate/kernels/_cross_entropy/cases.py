"""The loss's buckets and cases."""

from typing import Any

import torch

# With fewer logits than this, the launches cost more than torch's passes over them.
_LARGE = 2**24
# With fewer tokens for each unit of width, scaling the weight's gradient does.
_WIDTH_PER_TOKEN = 4

# The width and the vocabulary, from each model's configuration. The reference of a larger one takes too much memory.
_SMOLLM2_135M, _TINYLLAMA, _GPT2 = (576, 49152), (2048, 32000), (768, 50257)
_GEMMA2_WORDS, _GEMMA2_CAP, _LLAMA3_WORDS = 256000, 30.0, 128256


def size_class(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, **_: object) -> str:
    """A frozen weight, a cap and a divisor change no variant's standing."""
    if not (isinstance(weight, torch.Tensor) and isinstance(labels, torch.Tensor) and weight.ndim == 2):
        return "other"
    tokens = labels.numel()
    if tokens * weight.shape[0] < _LARGE:
        return "few logits"
    return "many tokens" if tokens * _WIDTH_PER_TOKEN >= weight.shape[1] else "few tokens"


def _case(tokens: int, model: tuple[int, int], dtype: str, **more: Any) -> dict[str, Any]:
    return {"tokens": tokens, "width": model[0], "words": model[1], "dtype": dtype, **more}


CASES = [
    _case(640, _TINYLLAMA, "bfloat16"),
    _case(2048, _SMOLLM2_135M, "bfloat16", divisor="tensor"),
    _case(640, _TINYLLAMA, "bfloat16", train="none"),
    _case(512, _GPT2, "float16"),
    _case(512, _GPT2, "float16", train="none"),
    _case(512, _SMOLLM2_135M, "float32"),
    _case(512, _SMOLLM2_135M, "float32", train="none"),
]
EDGES = [
    _case(67, (64, _GEMMA2_WORDS), "bfloat16", softcap=_GEMMA2_CAP, train="hidden", divisor="number"),
    _case(33, (72, _LLAMA3_WORDS), "bfloat16", train="weight", strided=True),
    _case(8300, (64, 1001), "bfloat16"),  # four chunks, summed in bf16
    _case(16500, (64, 1001), "bfloat16"),  # five, summed in fp32
    _case(2100, (40, 1001), "float16", divisor="tensor", strided=True),
    _case(2100, (33, 517), "float32", softcap=2.0),
    _case(5, (16, 100), "float16", ignored=1.0),
]


def inputs(
    device: torch.device,
    tokens: int,
    width: int,
    words: int,
    dtype: str,
    train: str = "both",
    softcap: float | None = None,
    divisor: str | None = None,
    ignored: float = 0.1,
    strided: bool = False,
) -> dict[str, Any]:
    hidden = torch.randn(tokens, width, device=device, dtype=getattr(torch, dtype))
    weight = hidden.new_empty(words, width).normal_(std=2 * width**-0.5)
    labels = torch.randint(words, (tokens,), device=device)
    labels[: round(ignored * tokens)] = -100  # a prompt
    if strided:
        hidden = torch.nn.functional.pad(hidden, (1, 2), value=torch.nan)[:, 1:-2]
        weight, labels = weight.T.contiguous().T, labels.int().repeat_interleave(2)[::2]
    divisors = {None: None, "number": 3 * tokens, "tensor": torch.full((), 3 * tokens, device=device)}
    return {
        "hidden": hidden.requires_grad_(train in ("both", "hidden")),
        "weight": weight.requires_grad_(train in ("both", "weight")),
        "labels": labels,
        "softcap": softcap,
        "divisor": divisors[divisor],
    }


def fill(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, **options: object) -> None:
    weight.detach().normal_(std=2 * max(1, hidden.shape[-1]) ** -0.5)
    labels.random_(len(weight))
    if isinstance(divisor := options.get("divisor"), torch.Tensor):
        divisor.detach().fill_(labels.numel())


def flops(tokens: int, width: int, words: int, train: str = "both", **_: object) -> int:
    return 2 * tokens * width * words * {"none": 1, "hidden": 2, "weight": 2, "both": 3}[train]
