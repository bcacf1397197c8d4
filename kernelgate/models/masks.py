"""Dense attention masks that are a causal window, documents packed into one row, or both."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kernelgate.flags import graphs, tracing

_FEWEST_QUERIES = 256  # reading a mask waits for the GPU, which a shorter call wouldn't repay
_read = WeakIdKeyDictionary()  # by mask, since a model's layers share one: its version, and what it meant then


def options(mask: Tensor) -> dict[str, Any] | None:
    """The keywords with which `attention` sees exactly the keys that this [batch or 1, 1, n, n] mask allows."""
    # What is recorded may be replayed on other values, and selective checkpointing expects the same ops twice.
    is_watched = graphs.is_capturing() or tracing.is_tracing() or torch._C._len_torch_dispatch_stack()
    if is_watched or mask.shape[-1] < _FEWEST_QUERIES or mask.is_meta or torch._C._are_functorch_transforms_active():
        return None
    version = None if mask.is_inference() else mask._version
    if mask in _read and _read[mask][0] == version:
        return _read[mask][1]  # type: ignore[no-any-return]
    with torch.inference_mode(False):  # a later call may save the documents for its backward pass
        found = _meaning(mask[:, 0])
    if found is None or version is not None:  # a write to an inference tensor leaves no trace
        _read[mask] = version, found
    return found


def _meaning(seen: Tensor) -> dict[str, Any] | None:
    position = torch.arange(seen.shape[-1], device=seen.device)
    first = seen.view(torch.uint8).argmax(-1)  # of the keys that each query sees
    start = position.where(first == position, 0).cummax(-1).values  # of its document, which also serves as the id
    reach = (position - first).max()
    expected = (position >= start.maximum(position - reach)[..., None]).tril_()
    facts = expected.eq_(seen).all(), (first > start).any(), start.any(), reach
    agrees, has_window, has_documents, farthest = torch.stack(facts).tolist()
    if not agrees:
        return None
    documents = (start[0] if len(start) == 1 else start) if has_documents else None
    return {"causal": True, "window": farthest + 1 if has_window else None, "documents": documents}
