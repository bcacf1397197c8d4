"""Launching wgmma.cu."""

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, allocator
from kernelgate.kernels._linear.operands import Bias, Product, decoding_defines
from kernelgate.kernels._quantize.formats import FORMATS, Quantized

SOURCE = Path(__file__).with_suffix(".cu")
TILE_ROWS = 16, 32, 64, 128, 192, 256

_FEATURES = _STEP = 128  # of a block, and the columns that it takes at a time
_THREADS, _MOST_STAGES, _MOST_SPLITS = 384, 8, 16
# In an SM's clock cycles, as measured on an H200: a step, each row in it, a block's start and end, and one more kernel.
_DECODING, _ROW, _BLOCK, _KERNEL = 650, 6.3, 4000, 2000
_L2_BYTES_PER_CYCLE = 2500


class Config(NamedTuple):
    rows: int  # of a block
    splits: int  # blocks that share a tile's columns
    stages: int

    def shared_bytes(self, format: str) -> int:
        form = FORMATS[format]
        stage = _STEP * 2 * self.rows + _FEATURES * (_STEP * form.bits // 8 + _STEP // form.block)
        return self.stages * (-(-stage // 1024) * 1024 + 16)

    def blocks(self, rows: int, features: int) -> int:
        return -(-rows // self.rows) * -(-features // _FEATURES) * self.splits


def options(cols: int, format: str, shared_limit: int) -> list[Config]:
    found = []
    for rows in TILE_ROWS:
        stages = min(_MOST_STAGES, shared_limit // Config(rows, 1, 1).shared_bytes(format))
        splits = range(1, min(_MOST_SPLITS, cols // _STEP) + 1)
        found += [Config(rows, count, stages) for count in splits if stages >= 3]
    return found


def choose(rows: int, features: int, cols: int, format: str, processors: int, shared_limit: int) -> Config:
    def cycles(config: Config) -> float:
        steps = -(-cols // (_STEP * config.splits))
        block = steps * (_DECODING + _ROW * config.rows) + _BLOCK + 10 * config.rows
        adding_up = _KERNEL + 8 * config.splits * rows * features / _L2_BYTES_PER_CYCLE
        return -(-config.blocks(rows, features) // processors) * block + adding_up * (config.splits > 1)

    return min(options(cols, format, shared_limit), key=cycles)


def defines(config: Config, format: str, dtype: torch.dtype) -> dict[str, object]:
    return {"ROWS": config.rows, "STAGES": config.stages, **decoding_defines(format, dtype, hardware=False)}


@functools.lru_cache(maxsize=PLANS)
def planned(
    shape: torch.Size, features: int, format: str, dtype: torch.dtype, device: int, config: Config | None = None
) -> Product:
    rows, cols = shape[:-1].numel(), shape[-1]
    gpu: Any = torch.cuda.get_device_properties(device)
    if config is None:
        config = choose(rows, features, cols, format, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
    sizes = (ctypes.c_int * 4)(rows, features, cols // _STEP, config.splits)
    padded = -(-rows // config.rows) * config.rows * cols

    def bound(name: str, blocks: int, threads: int, shared: int = 0) -> Any:
        kernel = _cuda.load(SOURCE, f"linear_{name}", device, **defines(config, format, dtype))
        return kernel.bound(blocks, threads, "8P", sizes, shared=shared, early=True)

    launches = [
        bound("arrange", -(-padded // (32 * 128)), 128),
        bound("wgmma", config.blocks(rows, features), _THREADS, config.shared_bytes(format)),
    ]
    room = padded * dtype.itemsize
    if config.splits > 1:
        launches.append(bound("add_up", -(-rows * features // (2 * 256)), 256))
        room += 4 * config.splits * rows * features
    new_room, new_out = allocator(device, (room,), torch.uint8), allocator(device, (*shape[:-1], features), dtype)

    def product(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
        room, out, (data, scales, _, _, tensor_scale) = new_room(), new_out(), weight
        addresses = (
            x.data_ptr(),
            room.data_ptr(),
            data.data_ptr(),
            scales.data_ptr(),
            0 if tensor_scale is None else tensor_scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            room.data_ptr() + 2 * padded,
            out.data_ptr(),
        )
        for launch in launches:
            launch(*addresses)
        return out

    return product


def prepare(x: torch.Tensor, weight: Quantized) -> Product:
    return planned(x.shape, weight.data.shape[0], weight.format, x.dtype, x.get_device())
