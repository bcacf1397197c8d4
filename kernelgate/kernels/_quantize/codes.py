"""Triton helpers between floats and codes with E exponent and M mantissa bits. A quad is four codes in one integer."""

import triton
import triton.language as tl

EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def quarters(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Every fourth column of a tile, from each of the four starts."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit floats in each word, as fp32."""
    if tl.bfloat16 == TYPE:
        values = as_float(tl.interleave(words << 16, words & -65536))
    else:
        values = tl.interleave(words, words >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def encode(size: tl.tensor, factor: tl.tensor, E: tl.constexpr, M: tl.constexpr) -> tl.tensor:
    """The code of size × factor, which must be in range, with rubbish from bit 23 up.

    Adding a number whose last place is the format's step makes the adder round, and leaves the steps in the low bits.
    """
    LAST_PLACE: tl.constexpr = 1.0 * (1 << (23 - M))
    if E == 2:  # The code is a concave function of the value: the least of three lines.
        low = as_bits(size * factor + LAST_PLACE)
        middle = as_bits(size * (factor * 0.5) + (LAST_PLACE + 1))
        high = as_bits(size * (factor * 0.25) + (LAST_PLACE + 2))
        code = tl.minimum(tl.minimum(low, middle), high)
    else:
        LOWEST: tl.constexpr = 129 - (1 << (E - 1))
        size *= factor
        power = tl.maximum(as_bits(size) & EXPONENT, LOWEST << 23)
        code = as_bits(as_float(power) * LAST_PLACE + size) + (power >> (23 - M)) - (LOWEST << M)
    return code


@triton.jit
def decode(leading: tl.tensor, E: tl.constexpr, M: tl.constexpr) -> tl.tensor:
    """The value of the code in an int32's top bits. With its fields in fp32's places, only the bias is wrong."""
    FIELDS: tl.constexpr = -(1 << 31) + (((1 << (E + M)) - 1) << (23 - M))
    return as_float((leading >> (8 - E)) & FIELDS) * 2.0 ** (128 - (1 << (E - 1)))


@triton.jit
def scale_value(code: tl.tensor, tensor_scale: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """What a block's values are multiplied by."""
    if BLOCK == 32:  # The same bit makes the subnormal 2^-127 of 0, and a NaN of 255.
        value = as_float(code << 23 | tl.where((code == 0) | (code == 255), 1 << 22, 0))
    else:
        value = tl.where(code & 127 == 127, float("nan"), decode(code << 24, 4, 3))
        if tensor_scale is not None:
            value *= tl.load(tensor_scale)
    return value


@triton.jit
def to_quads(
    sizes: tl.tensor, factor: tl.tensor, signs: tl.tensor, E: tl.constexpr, M: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """[n, 16] to [n, 4], with rubbish above the codes. Each code is that of size × factor, with the given top bit."""
    BITS: tl.constexpr = 1 + E + M
    if PTX is None:
        a, b, c, d = quarters(encode(sizes, factor, E, M))
        codes = a + ((b + ((c + (d << BITS)) << BITS)) << BITS)
        # One funnel shift takes in each sign, along with bits that the mask then drops.
        a, b, c, d = quarters(signs.to(tl.uint32, bitcast=True) >> (32 - BITS))
        tops = as_bits(((d << BITS | c) << BITS | b) << BITS | a)
        SIGNS: tl.constexpr = (1 + (1 << BITS)) * (1 + (1 << (2 * BITS))) << (BITS - 1)
        quads = codes & ~SIGNS | tops & SIGNS
    else:
        a, b, c, d = quarters(as_float(as_bits(sizes * factor) | signs & -(1 << 31)))
        quads = tl.inline_asm_elementwise(PTX, "=r,f,f,f,f", [a, b, c, d], tl.int32, is_pure=True, pack=1)
        if BITS == 6:  # The instruction gives each code a byte.
            quads = quads & 0x003F003F | quads >> 2 & 0x0FC00FC0
            quads = quads & 0xFFF | quads >> 4 & 0xFFF000
    return quads


@triton.jit
def from_quads(quads: tl.tensor, E: tl.constexpr, M: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """[n] to [n, 4]. Bits above the codes are ignored."""
    BITS: tl.constexpr = 1 + E + M
    if PTX is None:
        values = decode(quads[:, None] << (32 - BITS * (1 + tl.arange(0, 4)))[None, :], E, M)
    else:
        if BITS == 6:
            quads = quads & 0xFFF | quads << 4 & 0x0FFF0000
            quads = quads & 0x003F003F | quads << 2 & 0x3F003F00
        low, high = tl.inline_asm_elementwise(PTX, "=r,=r,r", [quads], (tl.int32, tl.int32), is_pure=True, pack=1)
        values = halves(tl.join(low, high), tl.float16)
    return values


@triton.jit
def in_rows(
    tensor: tl.tensor, first: tl.tensor, run: tl.tensor, cols: tl.tensor, RUN: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For runs from block `first` on, in rows not padded to whole blocks: each one's address, and its row's rest."""
    row_blocks = (cols.to(tl.int64) + (BLOCK - 1)) // BLOCK
    padding = (row_blocks * BLOCK - cols).to(tl.int32)
    # An end that lies far past the tile may as well be nearer, which keeps each run's division in 32 bits.
    FAR: tl.constexpr = 2 * run.shape[0]
    period = tl.minimum(row_blocks * (BLOCK // RUN), FAR).to(tl.uint32)
    to_end = tl.minimum((row_blocks - first % row_blocks) * (BLOCK // RUN), FAR).to(tl.uint32)
    place = run.to(tl.uint32) + (period - to_end)
    tensor += first * BLOCK - first // row_blocks * padding
    starts = tensor + (run * RUN - (place // period).to(tl.int32) * padding)
    return starts, (period - place % period).to(tl.int32) * RUN - padding
