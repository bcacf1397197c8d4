"""A case with smaller, ragged sizes in the same bucket.

A default bucket holds every size down to half of its bound, and cases tend to be round. So a kernel that forgets a mask
would be right on the case, and win calls on which it is wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from kernelgate.flags import call_text
from kernelgate.flags.ops import Case


def twin(case: Case | str, is_usable: Callable[[Case | str], bool]) -> Case | str | None:
    """With as many of its whole numbers lowered as `is_usable` allows: not each is a size, or free to change."""
    original, rebuild = _numbers(case)
    numbers = original
    for lower in (_odd, _round):
        places = [at for at, number in enumerate(original) if numbers[at] == number and lower(number) < number]
        # Sizes that depend on each other may be lowered only together.
        for group in [places, *([at] for at in places if len(places) > 1)]:
            changed = [lower(original[at]) if at in group else number for at, number in enumerate(numbers)]
            if changed != numbers and is_usable(rebuild(changed)):
                numbers = changed
    return None if numbers == original else rebuild(numbers)


def _odd(size: int) -> int:
    """The least in its bucket."""
    return _bound(size) // 2 + 1


def _round(size: int) -> int:
    """For a size that must be a multiple of something, but needn't be a power of two."""
    return _bound(size) // 4 * 3


def _bound(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _numbers(case: Case | str) -> tuple[list[int], Callable[[Sequence[int]], Case | str]]:
    """Those that may be sizes with a smaller one in their bucket, and the way back from others to a case."""
    if isinstance(case, str):
        shapes = (tensor.shape for tensor in call_text.tensors(call_text.read(case)))
        sizes = sorted({size for shape in shapes for size in shape if size > 3})
        return sizes, lambda numbers: call_text.resized(case, dict(zip(sizes, numbers, strict=True)))
    leaves, layout = pytree.tree_flatten(dict(case))
    places = [at for at, leaf in enumerate(leaves) if type(leaf) is int and leaf > 3]

    def rebuild(numbers: Sequence[int]) -> Any:
        changed = dict(zip(places, numbers, strict=True))
        return pytree.tree_unflatten([changed.get(at, leaf) for at, leaf in enumerate(leaves)], layout)

    return [leaves[at] for at in places], rebuild
