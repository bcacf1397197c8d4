"""How a sum's rows are shared among blocks and threads."""

from typing import NamedTuple

from kernelgate.kernels._sum import shapes

THREADS = 512
FEW_THREADS = 128  # for blocks that load only once, so that an SM has many at different stages
STAGE_BYTES = 16384
MOST_CLUSTER = 8
DEFINES = {"THREADS": THREADS, "FEW_THREADS": FEW_THREADS, "STAGE_BYTES": STAGE_BYTES, "MOST_CLUSTER": MOST_CLUSTER}

_LEAST_PIECE_BYTES = 65536  # a block loads nothing while it starts and while it adds up
_WAVES = 8  # so that SMs which are idle during the last one cost little


class Plan(NamedTuple):
    blocks: int
    threads: int
    pieces: int = 1  # the blocks that share a row
    cluster: int = 0
    cooperative: bool = False
    finish: bool = False  # whether a second kernel adds each row's pieces


def kernel_name(variant: str, rows: int, row_bytes: int) -> str:
    if variant != "plain":
        return variant
    return {shapes.NARROW: "lanes_8", shapes.MEDIUM: "lanes_32"}.get(shapes.kind_of(rows, row_bytes), variant)


def plan(kernel: str, rows: int, row_bytes: int, at_once: int) -> Plan:
    """`at_once` is how many blocks of THREADS threads the GPU runs together."""
    most_pieces = max(1, row_bytes // _LEAST_PIECE_BYTES)
    match kernel:
        case "staged":
            return Plan(-(-rows // (STAGE_BYTES // 8 // row_bytes * 8)), FEW_THREADS)  # as in plain.cu
        case "lanes_8" | "lanes_32":
            return Plan(-(-rows * int(kernel.removeprefix("lanes_")) // FEW_THREADS), FEW_THREADS)
        case "grid":
            pieces = min(most_pieces, max(1, at_once // rows))
            return Plan(min(rows * pieces, at_once), THREADS, pieces, cooperative=True)
        case "cluster":
            size = _cluster_size(rows, row_bytes, at_once)
            return Plan(rows * size, THREADS, size, cluster=size)
    pieces = min(most_pieces, max(1, _WAVES * at_once // rows))
    return Plan(rows * pieces, THREADS, pieces, finish=pieces > 1)


def _cluster_size(rows: int, row_bytes: int, at_once: int) -> int:
    """A block to an SM is enough, and a full wave may not fit, since a cluster lies in one group of SMs."""
    for size in (4, 2):
        if 0.45 * at_once <= rows * size <= 0.76 * at_once:
            return size
    # Large clusters make more waves, but are slow to start.
    return MOST_CLUSTER if row_bytes >= 4 * MOST_CLUSTER * _LEAST_PIECE_BYTES else 2
