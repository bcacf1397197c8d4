"""Which CUDA kernel takes rows of a given width, and in what shape. Nothing here needs a GPU.

The numbers of warps and blocks are given at launch, so a few compiled kernels serve every width.
"""

import itertools
from typing import NamedTuple

from kernelgate.kernels._launch import VECTOR_BYTES

# A thread's limit, by the vectors that it holds: four registers for each, and at least 16 to work in.
_REGISTERS = {1: 40, 2: 40, 4: 40, 8: 56, 10: 56, 16: 80}
_QUARTER_SM = 16384  # registers; a warp's all come from one quarter
_MOST_PARTS = 256  # every warp of the second pass reads all of its row's summaries


class Plan(NamedTuple):
    source: str  # a .cu file in this folder
    defines: dict[str, int]
    threads: int
    rows: int = 1  # for each block
    blocks: int = 1  # for each row
    shared: int = 0  # bytes
    numbers: tuple[int, ...] = ()  # the kernel's arguments after the width


def choose(variant: str, cols: int, itemsize: int, backward: bool) -> Plan:
    """A gradient holds twice the bytes, and takes two passes where a cluster has no room for them."""
    inputs = 2 if backward else 1
    vectors = cols * itemsize // VECTOR_BYTES
    if variant == "warp":
        return _warp(cols, itemsize, inputs)
    if variant == "block":
        return _block(vectors, inputs)
    if variant == "two_pass":
        return _two_pass(cols, itemsize, inputs)
    # Blocks of four to eight warps where that holds the row: a smaller one spends its time on the exchange.
    blocks = 16 if variant == "cluster_16" else 4 if vectors * inputs <= 4 * 256 * 8 else 8
    return _cluster(vectors, inputs, blocks) or _two_pass(cols, itemsize, inputs)


def _warp(cols: int, itemsize: int, inputs: int) -> Plan:
    vectors, loose = divmod(cols * itemsize, VECTOR_BYTES)
    if loose and vectors < 12:  # its loose ends would cost as much as its vectors
        return _narrow(cols, itemsize, inputs)
    # A group's access should cover a 32-byte sector at least, and a cache line where the row allows.
    each = 1 if vectors <= 2 else 2 if vectors <= 16 else 4
    lanes = _power_of_two(_groups(vectors, each))
    defines = _share(each, inputs) | {"LANES": lanes, "RAGGED": lanes >= 8}
    threads = 64 if each == 4 else 128  # small, but 32 blocks must still fill an SM
    return Plan("warp", defines, threads, rows=threads // lanes)


def _narrow(cols: int, itemsize: int, inputs: int) -> Plan:
    threads, lanes = 128, _power_of_two(_groups(cols, 16))
    items = next(count for count in (2, 4, 8, 12, 16) if cols <= lanes * count)  # an empty item costs as much as any
    at_once = threads // lanes
    tile = 16384 // (cols * itemsize * at_once) * at_once  # eight vectors in flight for each thread
    defines = {"THREADS": threads, "LANES": lanes, "ITEMS": items}
    return Plan("narrow", defines, threads, rows=tile, shared=inputs * tile * cols * itemsize, numbers=(tile,))


def _block(vectors: int, inputs: int) -> Plan:
    # Short chunks leave less of the last warp empty, which counts in a block of a few warps. One warp is better still.
    if inputs == 1 and 256 < vectors <= 1024:
        each, defines = 4, _share(4, inputs) | {"REGISTERS": 32}  # room for all of an SM's threads
    else:
        each, defines = 8 // inputs, _share(8 // inputs, inputs)
    return Plan("block", defines, 32 * _groups(vectors, 32 * each))


def _cluster(vectors: int, inputs: int, blocks: int) -> Plan | None:
    """As many blocks on an SM as fit, up to three, so that one reads while others compute. Then the shortest chunks."""
    for resident, held in itertools.product((3, 2, 1), (8, 10, 16)):
        warps = _groups(vectors, blocks * 32 * (held // inputs))
        if warps <= 32 and resident * warps <= 4 * (_QUARTER_SM // (32 * _REGISTERS[held])):
            return Plan("cluster", _share(held // inputs, inputs), 32 * warps, blocks=blocks)
    return None


def _two_pass(cols: int, itemsize: int, inputs: int) -> Plan:
    threads, each = 256, 8 // inputs
    at_once = threads * each * VECTOR_BYTES // itemsize
    steps = _groups(cols, at_once * _MOST_PARTS)
    parts = _groups(cols, at_once * steps)
    defines = _share(each, inputs) | {"REGISTERS": 64}  # its loop needs a few more
    return Plan("two_pass", defines, threads, blocks=parts, numbers=(parts, steps))


def _share(each: int, inputs: int) -> dict[str, int]:
    return {"LANES": 32, "VECTORS": each, "RAGGED": True, "REGISTERS": _REGISTERS[each * inputs]}


def _groups(count: int, size: int) -> int:
    return max(1, -(-count // size))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
