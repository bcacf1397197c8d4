"""The kernel that the Gluon probe launches. Gluon is experimental, so this import may fail where Triton's works."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def transpose(x: gl.tensor, out: gl.tensor, SIZE: gl.constexpr) -> None:
    """Through shared memory, from one explicit layout to another, with four warps."""
    BY_ROW: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    BY_COLUMN: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 32, [1, 0])
    row = gl.arange(0, SIZE, layout=gl.SliceLayout(1, BY_ROW))[:, None]
    col = gl.arange(0, SIZE, layout=gl.SliceLayout(0, BY_ROW))[None, :]
    tile = gl.allocate_shared_memory(gl.float32, [SIZE, SIZE], SHARED, gl.load(x + row * SIZE + col))
    to_col = gl.arange(0, SIZE, layout=gl.SliceLayout(1, BY_COLUMN))[:, None]
    to_row = gl.arange(0, SIZE, layout=gl.SliceLayout(0, BY_COLUMN))[None, :]
    gl.store(out + to_row * SIZE + to_col, tile.load(BY_COLUMN))
