"""The usual advice for an H100, one piece at a time, as settings of the Triton kernel."""

from typing import NamedTuple


class Config(NamedTuple):
    block: int = 1024  # 16-bit words of a row that are moved in one step
    warps: int = 8
    stages: int = 1
    eviction: str = ""


CONFIGS = {
    "plain": Config(),
    "evict_last": Config(eviction="evict_last"),
    "block_128": Config(block=128),
    "block_256": Config(block=256),
    "block_512": Config(block=512),
    "block_2048": Config(block=2048),
    "four_stages": Config(stages=4),
    "four_warps": Config(warps=4),
}
