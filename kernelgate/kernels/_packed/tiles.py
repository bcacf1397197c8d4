"""Launching edges.cu, and then vectors.cu or bulk.cu."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda.kernel import Arguments, Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._packed.launchers import Move

FOLDER = Path(__file__).parent
_UNITS = {2: "short", 4: "int", 8: "uint2", 16: "uint4"}
_SCAN_THREADS, _SCAN_EACH = 1024, 4  # as in edges.cu
_CLEARED_BY_A_BLOCK = 65536  # bytes


class _Lengths(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("values", "stride", "itemsize", "total", "padding", "padding_bytes")
    )


class _Problem(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("merged", "a", "b", "a_bytes", "b_bytes", "edges", "segments"))


class Form(NamedTuple):
    name: str
    threads: int
    tile: int  # bytes
    defines: dict[str, object]


def choose(unit: int, bulk: bool) -> Form:
    """`unit` is the bytes, up to 16, that every address and the length of a row are multiples of."""
    if bulk and unit == 16:
        return Form("bulk", 32, 8192, {"TILE": 8192})
    threads, loads = 256, min(16, 64 // unit)
    return Form("vectors", threads, threads * loads * unit, {"THREADS": threads, "LOADS": loads, "UNIT": _UNITS[unit]})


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
    scan = Arguments(
        _Lengths(*a_lengths, a_total, a + a_bytes, a_padding),
        _Lengths(*b_lengths, b_total, b + b_bytes, b_padding),
        *map(ctypes.c_int64, (edges, segments, row_bytes)),
    )
    clearing = -(-(a_padding + b_padding) // _CLEARED_BY_A_BLOCK)
    threads = _SCAN_THREADS if clearing else min(_SCAN_THREADS, 32 * -(-segments // (32 * _SCAN_EACH)))

    bits = merged | a | b | row_bytes | 16
    form, kernel, early = _copier(device, bits & -bits, bulk, is_split)
    blocks = sum(-(-source // form.tile) for source in ((size,) if is_split else (a_bytes, b_bytes)))
    return [
        (_scanner(device), 1 + clearing, threads, scan, False),
        (kernel, blocks, form.threads, Arguments(_Problem(merged, a, b, a_bytes, b_bytes, edges, segments)), early),
    ]


@functools.cache
def _scanner(device: int) -> Kernel:
    return _cuda.load(FOLDER / "edges.cu", "packed_edges", device)


@functools.cache
def _copier(device: int, unit: int, bulk: bool, is_split: bool) -> tuple[Form, Kernel, bool]:
    form = choose(unit, bulk)
    kernel = _cuda.load(FOLDER / f"{form.name}.cu", f"packed_{form.name}", device, SPLIT=int(is_split), **form.defines)
    return form, kernel, torch.cuda.get_device_capability(device) >= (9, 0)  # as runs.cuh decides
