"""How a decoding call's keys are split among blocks, and the launches that follow from it."""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from kernelgate.kernels._attention import decoding
from kernelgate.kernels._launch import allocator, can_start_early, on_device
from kernelgate.kernels._triton_launch import Launch


class Tuning(NamedTuple):
    tile_bytes: int = 16384  # of keys
    warps: int = 4
    stages: int = 3
    blocks_per_sm: int = 3  # that fit at once, with the above
    wave_tiles: int = 10  # a further wave of blocks evens out unequal lengths, if it leaves each block this many tiles
    most_waves: int = 4
    most_splits: int = 64
    early: bool = True  # programmatic dependent launch, where the GPU has it


TUNING = Tuning()


class Plan:
    """The launches for all calls with these shapes, strides, dtypes, alignments and device. It keeps no tensor.

    A query sees the keys from `behind` before its position to `ahead` after it. Each row of q, k and v is packed.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor | None,
        key_mask: Tensor | None,
        ahead: int,
        behind: int,
        scale: float,
    ) -> None:
        (batch, heads, queries, width), (_, groups, keys, _), tuning = q.shape, k.shape, TUNING
        rows, columns = (max(16, triton.next_power_of_2(size)) for size in (heads // groups * queries, width))
        tile = max(16, min(128, tuning.tile_bytes // (columns * q.itemsize)))
        sms, is_recent = hardware(q.get_device())
        splits = count_splits(batch * groups, -(-min(keys, queries + behind) // tile), sms)
        early = tuning.early and is_recent
        is_large = rows * columns > 8192  # for the registers of four warps, and for 100 kB of shared memory
        self._new_out = allocator(q.get_device(), q.shape, q.dtype)
        self._new_partial = allocator(q.get_device(), (batch * heads * queries * splits, width + 4), torch.float32)
        self._attend = Launch(
            decoding.attend_split,
            (splits, groups, batch),
            *(x.stride()[:3] for x in (q, k, v)),
            0 if lengths is None else lengths.expand(batch).stride(0),
            *((0, 0) if key_mask is None else key_mask.expand(batch, keys).stride()),
            *(queries, keys, ahead, behind, scale / math.log(2)),
            *(heads // groups, width, rows, columns, tile, splits > 1, early),
            num_warps=8 if is_large else tuning.warps,
            num_stages=2 if is_large else tuning.stages,
            launch_pdl=early,
        )
        self._join = None
        if splits > 1:
            padded = max(4, triton.next_power_of_2(splits))
            self._join = Launch(
                decoding.join_splits,
                (batch * heads * queries, 1, 1),
                *(splits, width, columns, padded, early),
                num_warps=max(1, min(8, padded * columns // 1024)),
                launch_pdl=early,
            )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        lengths: Tensor | None = None,
        key_mask: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        out = self._new_out()
        with on_device(q):
            if self._join is None:
                self._attend.run(q, k, v, lengths, key_mask, out)
            else:
                partial = self._new_partial()
                self._attend.run(q, k, v, lengths, key_mask, partial)
                self._join.run(partial, out)
        return out


def count_splits(planes: int, tiles: int, sms: int) -> int:
    """For this many heads of keys in all, each of this many tiles. The blocks stay within whole waves."""
    resident = TUNING.blocks_per_sm * sms
    waves = max(1, min(TUNING.most_waves, planes * tiles // (resident * TUNING.wave_tiles)))
    return max(1, min(TUNING.most_splits, tiles, waves * resident // planes))


@functools.cache
def hardware(device: int) -> tuple[int, bool]:
    """Its SMs, and whether a kernel can start before the last has finished."""
    return torch.cuda.get_device_properties(device).multi_processor_count, can_start_early(device)
