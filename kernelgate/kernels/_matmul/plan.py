"""How one product is cut into tiles and dealt to the SMs."""

from typing import NamedTuple

LINE = 128  # bytes of each row in one step along K: a cache line, and the width of TMA's swizzle
WGMMA_STAGING = 2 * LINE  # bytes of shared memory for each row of output on its way out


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1

    def shared_bytes(self, staging: int) -> int:
        """The stages with their barriers, and room for the output."""
        return self.stages * ((self.m + self.n) * LINE + 16) + staging


class Plan(NamedTuple):
    """A worker is a block, or a cluster of them. It takes every `workers`-th of the first `whole` tiles.

    The `split` tiles after those are Stream-K's: their steps along K are laid end to end, and shared evenly among the
    first `sharers` workers. Worker w leaves its sums for split tile t in slot w + t, and a second kernel adds each
    tile's slots up in order. So no block waits for another, and the result never depends on timing.
    """

    tile: Tile
    tiles_m: int
    tiles_n: int
    steps: int
    group: int  # rows of tiles that are walked together, so that their columns of B are still in L2
    workers: int
    split: int = 0
    sharers: int = 0

    @property
    def whole(self) -> int:
        return self.tiles_m * self.tiles_n - self.split

    @property
    def partial_sums(self) -> int:
        tile = self.tile
        return (self.sharers + self.split - 1) * tile.m * tile.cluster_m * tile.n * tile.cluster_n


def is_worth_keeping(operand_bytes: int, l2_bytes: int) -> bool:
    """A larger operand is marked to leave L2 first, if all who read it do so at the same time."""
    return 4 * operand_bytes < l2_bytes


def lay_out(m: int, n: int, k: int, tile: Tile, workers: int, sharers: int = 0) -> Plan:
    """With `sharers`, the tiles of a last wave that isn't full are split among at most that many."""
    height, width = tile.m * tile.cluster_m, tile.n * tile.cluster_n
    tiles_m, tiles_n, steps = -(-m // height), -(-n // width), -(-k // tile.k)
    split = tiles_m * tiles_n % workers
    sharers = min(sharers, split * steps)
    if sharers <= split:
        split = sharers = 0
    # A wave reads least if it is square.
    bands = -(-tiles_m // max(1, round((workers * width / height) ** 0.5)))
    busy = min(workers, sharers or tiles_m * tiles_n) if tiles_m * tiles_n < workers else workers
    return Plan(tile, tiles_m, tiles_n, steps, -(-tiles_m // bands), busy, split, sharers)
