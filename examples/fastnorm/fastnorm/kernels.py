import torch
import triton
import triton.language as tl


@triton.jit
def rows_in_registers(x, weight, out, rows, cols, eps, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < cols)
    values = tl.load(x + row * cols + col, mask=inside, other=0.0).to(tl.float32)
    weights = tl.load(weight + col, mask=col < cols).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / cols + eps)
    tl.store(out + row * cols + col, values * scale * weights, mask=inside)


@triton.jit
def row_in_pieces(x, weight, out, cols, eps, COLS: tl.constexpr, PIECES: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * cols
    squares = tl.zeros([COLS], tl.float32)
    for piece in range(PIECES):
        col = piece * COLS + tl.arange(0, COLS)
        values = tl.load(x + start + col, mask=col < cols, other=0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / cols + eps)
    for piece in range(PIECES):
        col = piece * COLS + tl.arange(0, COLS)
        values = tl.load(x + start + col, mask=col < cols).to(tl.float32)
        weights = tl.load(weight + col, mask=col < cols).to(tl.float32)
        tl.store(out + start + col, values * scale * weights, mask=col < cols)


def one_pass(x, weight, eps=1e-6):
    out, rows, cols = torch.empty_like(x), x.numel() // x.shape[-1], x.shape[-1]
    width = triton.next_power_of_2(cols)
    height = max(1, 2048 // width)  # narrow rows share a block
    with torch.cuda.device(x.get_device()):
        launch = rows_in_registers[(triton.cdiv(rows, height),)]
        launch(x, weight, out, rows, cols, eps, height, width, num_warps=max(4, width // 1024))
    return out


def two_pass(x, weight, eps=1e-6):
    out, cols = torch.empty_like(x), x.shape[-1]
    with torch.cuda.device(x.get_device()):
        row_in_pieces[(x.numel() // cols,)](x, weight, out, cols, eps, 2048, triton.cdiv(cols, 2048), num_warps=8)
    return out


def fits(x, weight, eps=1e-6):
    dense = x.is_contiguous() and weight.is_contiguous() and x.numel() > 0
    alike = weight.shape == x.shape[-1:] and weight.dtype == x.dtype and weight.device == x.device
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return dense and alike and not needs_grad and x.dtype != torch.float64 and isinstance(eps, float)


def fits_in_registers(x, weight, eps=1e-6):
    return fits(x, weight, eps) and x.shape[-1] <= 16384
