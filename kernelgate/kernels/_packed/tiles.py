"""Launching edges.cu, and then vectors.cu or bulk.cu. A short copy is vectors.cu alone."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda.kernel import Arguments, Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._packed.move import Move

FOLDER = Path(__file__).parent
_UNITS = {2: "Half", 4: "u32", 8: "uint2", 16: "uint4"}
# A full SM then has 64 KiB on its way, which covers memory's latency. Any more only waits in queues.
_THREADS, _TILE, _BULK_TILE = 128, 4096, 2048
_SUMMING_THREADS = 1024  # as edges.cu is compiled for
_CLEARED_BY_A_THREAD = 64  # bytes
# Below this many bytes, the wait for edges.cu would be a large share of the time, so each block makes its own table.
ALONE_BYTES = 2**27
ALONE_LOADS = 4  # for each thread: a large tile spreads the cost of that table
_ALONE_THREADS, _ALONE_SEGMENTS = 256, 1024


class Form(NamedTuple):
    name: str
    threads: int
    tile: int  # bytes
    defines: dict[str, object]


def choose(source: int, run: int, bulk: bool) -> Form:
    """From the alignment, up to 16 bytes, of the sources and of every run wherever it lies."""
    if bulk and run == 16:
        return Form("bulk", 32, _BULK_TILE, {"TILE": _BULK_TILE})
    unit = 4 if run == 2 and source >= 4 else run
    loads = _TILE // (_THREADS * unit)
    defines: dict[str, object] = {"THREADS": _THREADS, "LOADS": loads, "UNIT": _UNITS[unit], "HALVES": int(unit > run)}
    return Form("vectors", _THREADS, _TILE, defines)


def alone() -> Form:
    """For runs that all lie on 16-byte boundaries."""
    defines = {"THREADS": _ALONE_THREADS, "LOADS": ALONE_LOADS, "UNIT": _UNITS[16], "OWN_SEGMENTS": _ALONE_SEGMENTS}
    return Form("vectors", _ALONE_THREADS, 16 * ALONE_LOADS * _ALONE_THREADS, defines)


def launch(move: Move, bulk: bool) -> None:
    is_split, merged, a, b, a_lengths, b_lengths, a_total, b_total = move
    segments = a_lengths.numel()
    edges = merged.new_empty(2 * segments + 2, dtype=torch.int64)
    for kernel, blocks, threads, arguments, early in _launches(
        merged.get_device(),
        bulk,
        is_split,
        (merged.data_ptr(), merged.nbytes),
        (a.data_ptr(), a.nbytes, a_total),
        (0, 0, b_total) if b is None else (b.data_ptr(), b.nbytes, b_total),
        (a_lengths.data_ptr(), a_lengths.stride(0), a_lengths.itemsize),
        (b_lengths.data_ptr(), b_lengths.stride(0), b_lengths.itemsize),
        (edges.data_ptr(), segments),
    ):
        kernel.launch(blocks, threads, arguments, early=early)


@functools.lru_cache(maxsize=1024)  # a model's loop sees the same addresses again and again
def _launches(
    device: int, bulk: bool, is_split: bool, *facts: tuple[int, ...]
) -> list[tuple[Kernel, int, int, Arguments, bool]]:
    (merged, size), (a, a_size, a_total), (b, b_size, b_total), a_lengths, b_lengths, (edges, segments) = facts
    row_bytes = size // (a_total + b_total)
    a_bytes, b_bytes = a_total * row_bytes, b_total * row_bytes
    a_padding, b_padding = (a_size - a_bytes, b_size - b_bytes) if is_split else (0, 0)
    threads = _SUMMING_THREADS if a_padding or b_padding else min(_SUMMING_THREADS, 32 * -(-segments // 32))
    summing, clearing = -(-segments // threads), -(-max(a_padding, b_padding) // (threads * _CLEARED_BY_A_THREAD))
    sides = (*a_lengths, a_total, a + a_bytes, a_padding, *b_lengths, b_total, b + b_bytes, b_padding)
    problem = merged, a, b, a_bytes, b_bytes, edges, segments
    source, run = _alignment(merged if is_split else a | b), _alignment(merged | a | b | row_bytes)
    is_alone = size < ALONE_BYTES and segments <= _ALONE_SEGMENTS and run == 16 and not clearing
    form, kernel, early = _copier(device, source, run, bulk, is_split, is_alone)
    blocks = sum(-(-part // form.tile) for part in ((size,) if is_split else (a_bytes, b_bytes)))
    if is_alone:
        return [(kernel, blocks, form.threads, Arguments(_struct(*problem, *sides, row_bytes)), False)]
    sums = Arguments(_struct(*sides), *map(ctypes.c_int64, (edges, segments, row_bytes, summing)))
    return [
        (_summer(device), 2 * (summing + clearing), threads, sums, False),
        (kernel, blocks, form.threads, Arguments(_struct(*problem)), early),
    ]


def _struct(*fields: int) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(fields))(*fields)


def _alignment(bits: int) -> int:
    return (bits | 16) & -(bits | 16)


@functools.cache
def _summer(device: int) -> Kernel:
    return _cuda.load(FOLDER / "edges.cu", "packed_edges", device)


@functools.cache
def _copier(
    device: int, source: int, run: int, bulk: bool, is_split: bool, is_alone: bool
) -> tuple[Form, Kernel, bool]:
    form = alone() if is_alone else choose(source, run, bulk)
    kernel = _cuda.load(FOLDER / f"{form.name}.cu", f"packed_{form.name}", device, SPLIT=int(is_split), **form.defines)
    return form, kernel, torch.cuda.get_device_capability(device) >= (9, 0)  # as runs.cuh decides
