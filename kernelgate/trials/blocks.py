"""The order of measurements. In an ABBA or BAAB block, a steady drift weighs on both sides alike."""

import random
from collections.abc import Callable, Sequence
from statistics import median
from typing import TypedDict

BLOCKS = 40
FEWEST_BLOCKS = 12  # for slow ops: enough for the sign test to tell a gain from chance
PLAIN = 1.2  # far enough from the margin that more blocks could change no verdict


class Block(TypedDict):
    order: str
    microseconds: list[float]


def measure(time_each: Callable[[str], Sequence[float]], count: int, rng: random.Random) -> list[Block]:
    """Run `count` blocks. `time_each` takes a string of As and Bs, and times those sides in that order."""
    orders = [rng.choice(("ABBA", "BAAB")) for _ in range(count)]
    times = time_each("".join(orders))
    return [
        Block(order=order, microseconds=[round(time, 3) for time in times[4 * index : 4 * index + 4]])
        for index, order in enumerate(orders)
    ]


def measure_until_plain(time_each: Callable[[str], Sequence[float]], count: int, rng: random.Random) -> list[Block]:
    """As `measure`, but the fewest blocks do if the answer is plain, or if B is behind in every one of them."""
    found = measure(time_each, min(count, FEWEST_BLOCKS), rng)
    if count <= len(found) or is_plain(found) or max(ratios(found)) < 1:
        return found
    return found + measure(time_each, count - len(found), rng)


def is_plain(found: Sequence[Block]) -> bool:
    """Whether one side is far ahead in every block."""
    return min(gains := ratios(found)) > PLAIN or max(gains) < 1 / PLAIN


def is_behind(found: Sequence[Block]) -> bool:
    """Whether B is the slower side in most blocks."""
    return median(ratios(found)) < 1


def ratios(found: Sequence[Block]) -> list[float]:
    """Each block's speedup of B."""
    return [_total(block, "A") / max(_total(block, "B"), 1e-3) for block in found]


def _total(block: Block, side: str) -> float:
    return sum(time for letter, time in zip(block["order"], block["microseconds"], strict=True) if letter == side)
