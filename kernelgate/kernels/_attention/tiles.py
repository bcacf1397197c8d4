"""What the banded kernels share: how a block learns its mask, and how tiles are described to TMA."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgate.kernels._attention.blocks import band_span
from kernelgate.kernels._launch import need_context

# With these left unspecialised, one compiled kernel serves every length, window and count of heads.
SIZES = ["sequences", "heads", "group_size", "queries", "keys", "low", "high"]


class Config(NamedTuple):
    own: int  # tokens that a block keeps
    other: int  # tokens of the other side that it takes in each step
    warps: int
    stages: int


@functools.cache
def shared_limit(device: int) -> int:
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.cache
def choose(configs: tuple[Config, ...], kept: int, width: int, limit: int) -> Config:
    """The first that lets two blocks share an SM, so that one's softmax hides behind the other's MMA; or that fits.

    Shared memory holds `kept` tiles of a block's own, two of the other side's for each stage, and some barriers.
    """
    for room in (limit // 2, limit):
        for config in configs:
            if (needed := 2 * width * (kept * config.own + 2 * config.stages * config.other) + 1024) <= room:
                return config
    raise RuntimeError(f"attention at width {width} needs {needed} B of shared memory, and the GPU has {limit}")


def padded_width(x: Tensor) -> int:
    """TMA fills the rest of a tile with zeros."""
    return max(16, 1 << (x.shape[3] - 1).bit_length())


def describe(rows: int, *tensors: Tensor) -> list[TensorDescriptor]:
    need_context(tensors[0])
    tile = [1, 1, rows, padded_width(tensors[0])]
    return [TensorDescriptor(x, list(x.shape), list(x.stride()), tile) for x in tensors]


@triton.jit
def load(tiles: tl.tensor_descriptor, sequence: tl.tensor, head: tl.tensor, start: tl.tensor) -> tl.tensor:
    tile = tiles.load([sequence, head, start, 0])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def store(tiles: tl.tensor_descriptor, sequence: tl.tensor, head: tl.tensor, start: tl.tensor, tile: tl.tensor) -> None:
    tiles.store([sequence, head, start, 0], tile.to(tiles.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def find_view(
    ids: tl.tensor,
    spans: tl.tensor,
    id_row: tl.tensor,
    block: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tl.tuple:
    """What a block of queries, or of keys, sees of the other side: its span, and what `masked` needs."""
    if OF_KEYS:
        length, other_length, behind, ahead = keys, queries, -high, -low
    else:
        length, other_length, behind, ahead = queries, keys, low, high
    token = tl.minimum(block * OWN + tl.arange(0, OWN), length - 1)
    view: tl.tuple = (token + behind, tl.minimum(token + ahead, other_length - 1))
    if ids is None:
        span = band_span(block, length, other_length, behind, ahead, OWN, OTHER)
    else:
        other_blocks = tl.cdiv(other_length, OTHER)
        spans += 4 * (id_row * (tl.cdiv(length, OWN) + other_blocks) + (other_blocks if OF_KEYS else 0) + block)
        span = (tl.load(spans), tl.load(spans + 1), tl.load(spans + 2), tl.load(spans + 3))
        end = ids + (id_row.to(tl.int64) + 1) * keys  # both sides end at the last id
        view = (view[0], view[1], tl.load(end - length + token), end - other_length, other_length)
    return span, view


@triton.jit
def masked(scores: tl.tensor, span: tl.tuple, view: tl.tuple, at: tl.tensor) -> tl.tensor:
    """The scores against block `at` of the other side, with -inf for what isn't seen.

    A branch in one loop beats a second loop for the edges, which would have to fill its pipeline again.
    """
    if (at < span[1]) | (at >= span[2]):
        start, column = at * scores.shape[1], tl.arange(0, scores.shape[1])
        seen = (column[None, :] >= (view[0] - start)[:, None]) & (column[None, :] <= (view[1] - start)[:, None])
        if len(view) > 2:
            seen &= view[2][:, None] == tl.load(view[3] + start + column, mask=start + column < view[4])[None, :]
        scores = tl.where(seen, scores, -float("inf"))
    return scores
