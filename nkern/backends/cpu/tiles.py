"""The pieces that matmuls and attention share: packing, the register tile, and the thin matmul.

The right operand is packed into panels one tile wide, which stay in L2. A strip of the left operand, one tile
high, stays in L1 while it meets every panel. Results go to scratch rows that are padded to whole tiles, so the
tile needs no masks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nkern.backends.cpu.emitter import LINE, Emitter, Mask, Pointer
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, concatenated, declared, ir_type, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.views import View

# Which way a matrix's elements are adjacent in memory, if either.
BY_ROWS, BY_COLUMNS, STRIDED = "rows", "columns", "strided"

# The most rows in a thin matmul.
THIN_ROWS = 16
# How many rows or columns of the right operand a thin matmul streams at once. They are taken far apart, so that each
# stream runs on through memory; that reads a quarter faster than neighbouring rows do.
_STREAMS = 4
_UNROLL = 4
# The most bytes by which a stream is fetched early.
_AHEAD = 2048


class Operand(NamedTuple):
    """What the code assumes of a matrix. One of bfloat16 may be packed in `pairs` along an axis, as if float32."""

    dtype: DType
    order: str
    pairs: int | None = None

    @classmethod
    def of(cls, view: View) -> "Operand":
        is_dense_down, is_dense_across = (stride == view.dtype.itemsize for stride in view.strides[-2:])
        if is_dense_across and (view.shape[-1] > 1 or not is_dense_down):
            return cls(view.dtype, BY_ROWS)
        return cls(view.dtype, BY_COLUMNS if is_dense_down else STRIDED)

    @property
    def transposed(self) -> "Operand":
        return Operand(self.dtype, {BY_ROWS: BY_COLUMNS, BY_COLUMNS: BY_ROWS}.get(self.order, STRIDED))


class Matrix(NamedTuple):
    """An address, and the bytes from one row and from one column to the next."""

    origin: Pointer
    row_stride: Int
    column_stride: Int

    @classmethod
    def operand(cls, addresses: Pointer, parameters: Pointer, index: Int) -> "Matrix":
        return cls(addresses.follow(index), parameters[index * 2], parameters[index * 2 + 1])

    def at(self, row: Int, column: Int) -> "Matrix":
        """Return the matrix that begins at an element of this one."""
        return Matrix(self.origin + row * self.row_stride + column * self.column_stride, *self[1:])

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.origin, self.column_stride, self.row_stride)


def operands(e: Emitter, count: int) -> list[Matrix]:
    """Return a kernel's first operands."""
    return [Matrix.operand(e.arguments[0], e.arguments[1], index) for index in range(count)]


def tile_width(target: Target, dtype: DType) -> int:
    """Return the columns in a register tile of the accumulator's `dtype`."""
    return target.blocks.vectors * target.blocks.vector // dtype.itemsize


def row_packer(emitter: Emitter, operand: Operand) -> Callable[..., None]:
    """Return `pack(*matrix, rows, columns, destination, pitch)`, which makes rows of the accumulator's dtype.

    It may write a vector past the last row and column.
    """
    size = dtypes.widened(operand.dtype).itemsize

    def place(to: Pointer, pitch: Vec, row: Vec, column: Vec) -> Pointer:
        return to + row * pitch + column * size

    return emitter.helper("piiiipi", lambda e, *_: _pack(e, operand, place))


def panel_packer(emitter: Emitter, operand: Operand) -> Callable[..., None]:
    """Return `pack(*matrix, rows, columns, destination, pitch)`, which makes panels `pitch` bytes apart."""
    wide = dtypes.widened(operand.dtype)
    width = tile_width(emitter.target, wide)

    def place(to: Pointer, pitch: Vec, row: Vec, column: Vec) -> Pointer:
        panel = to + (column >> width.bit_length() - 1) * pitch
        return panel + (row * width + (column & width - 1)) * wide.itemsize

    return emitter.helper("piiiipi", lambda e, *_: _pack(e, operand, place))


def _pack(e: Emitter, operand: Operand, place: Callable[[Pointer, Vec, Vec, Vec], Pointer]) -> None:
    """Read the source by lines, which are its rows unless its columns lie better."""
    *source, rows, columns, to, pitch = e.arguments
    lanes = e.lanes(operand.dtype)
    is_turned = operand.order == BY_COLUMNS
    lines = Matrix(*source).transposed if is_turned else Matrix(*source)
    if operand.order != STRIDED:
        lines = Matrix(lines.origin, lines.row_stride, operand.dtype.itemsize)
    count, length = (columns, rows) if is_turned else (rows, columns)
    across, along = (2 if operand.pairs == axis ^ is_turned else 1 for axis in (0, 1))
    # Pairs are padded with zeros to a multiple of 16, which is what AMX takes at a time.
    units = ((count + 31) >> 5) * 16 if across == 2 else count
    stop = (length + (along - 1)) // along

    def load(line: Vec, at: Vec, width: int, mask: Mask, ahead: int) -> Vec:
        start = lines.at(line * across, at * along)
        for extra in range(across):
            start.at(ahead * across + extra, 0).origin.prefetch(2)
        if along == 2:
            halves = start.origin.load(dtypes.uint16, 2 * width, e.first(length - at * 2, 2 * width))
            return Vec(e.builder, e.builder.bitcast(halves.ir, ir_type(dtypes.float32, width)), dtypes.float32, width)
        if across == 2:
            exist = [(line * 2 + half < count).splat(width) for half in (0, 1)]
            low, high = (
                start.at(half, 0).origin.load(dtypes.uint16, width, exists if mask is None else exists & mask)
                for half, exists in enumerate(exist)
            )
            return (low.to(dtypes.uint32) | high.to(dtypes.uint32) << 16).viewed(dtypes.float32)
        return load_along_row(e, operand.transposed if is_turned else operand, start, width, mask)

    if not is_turned:
        with e.range(0, units) as line:

            def copy(at: Vec, width: int, mask: Mask) -> None:
                place(to, pitch, line, at).store(load(line, at, width, mask, _STREAMS))

            e.sweep(0, stop, lanes, e.target.blocks.vectors, copy)
        return
    with e.range(0, units, lanes) as first:
        chosen = [(first + lane).at_most(units - 1) for lane in range(lanes)]

        def turn(at: Vec, width: int, mask: Mask) -> None:
            for lane, x in enumerate(transposed([load(line, at, width, mask, lanes) for line in chosen])):
                place(to, pitch, at + lane, first).store(x)

        e.sweep(0, stop, lanes, 1, turn)


def load_along_row(e: Emitter, operand: Operand, at: Matrix, lanes: int, mask: Mask) -> Vec:
    """Load the first elements of a matrix's first row."""
    origin = at.origin if operand.order == BY_ROWS else at.origin + e.counting(lanes) * at.column_stride
    return origin.load(operand.dtype, lanes, mask)


def transposed(vectors: list[Vec]) -> list[Vec]:
    """Transpose a square by swapping its off-diagonal blocks, at each block size."""
    lanes = len(vectors)
    for size in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        high = [pick + size for pick in low]
        vectors = [
            vectors[index ^ size].shuffle(high, x) if index & size else x.shuffle(low, vectors[index ^ size])
            for index, x in enumerate(vectors)
        ]
    return vectors


def strip_multiplier(
    emitter: Emitter, dtype: DType, transposes: bool = False, in_pairs: bool = False
) -> Callable[..., None]:
    """Return `multiply(a, a_pitch, rows, panels, panel_pitch, depth, columns, c, c_pitch, adds)`.

    It sets a strip of `c` to a strip of `a` times the packed panels, or adds to it if `adds` is not zero. If it
    `transposes`, the strip is some columns of `a`. If both are packed `in_pairs`, the depth counts those.
    """
    blocks = emitter.target.blocks
    lanes = emitter.lanes(dtype)
    size = dtype.itemsize
    width = lanes * blocks.vectors
    multiply_add = _dot_pairs if in_pairs else Vec.fma

    def body(e: Emitter, *arguments: Vec) -> None:
        a, a_pitch, rows, panels, panel_pitch, depth, columns, c, c_pitch, adds = e.arguments
        # Rows past the last repeat it, into scratch rows that nobody reads.
        down, along = (size, a_pitch) if transposes else (a_pitch, size)
        a_rows = [a + (rows - 1).at_most(row) * down for row in range(blocks.rows)]

        def multiply(column: Vec, vectors: int) -> None:
            index = column >> width.bit_length() - 1
            panel = panels + index * panel_pitch + (column & width - 1) * size
            tile = [(row, vector) for row in range(blocks.rows) for vector in range(vectors)]
            sums = {key: Variable(e.constant(0, dtype, lanes)) for key in tile}
            places = {(row, vector): c + row * c_pitch + (column + vector * lanes) * size for row, vector in tile}

            def step(k: Vec) -> None:
                b = [(panel + (k * width + v * lanes) * size).load(dtype, lanes) for v in range(vectors)]
                for row, start in enumerate(a_rows):
                    x = (start + k * along).load(dtype).splat(lanes)
                    for vector in range(vectors):
                        sums[row, vector].value = multiply_add(x, b[vector], sums[row, vector].value)

            for (_, vector), place in places.items():
                if vector * blocks.vector % LINE == 0:
                    place.prefetch()
            # Meeting a panel takes long enough to fetch one row of the next strip.
            upcoming = a + (index % blocks.rows + blocks.rows) * a_pitch
            with e.range(0, depth & -_UNROLL, _UNROLL) as k:
                if not transposes:
                    (upcoming + k * size).prefetch(2)
                for offset in range(_UNROLL):
                    step(k + offset)
            with e.range(depth & -_UNROLL, depth) as k:
                step(k)
            with e.when(adds.differs(0)):
                for key, place in places.items():
                    sums[key].value += place.load(dtype, lanes)
            for key, place in places.items():
                place.store(sums[key].value)

        # Narrower tiles take the last vectors. The rest of that panel was never packed, and whatever lies there may
        # be subnormal, which on Intel's processors is thirty times slower.
        start = e.int(0)
        stop = columns + (lanes - 1)
        vectors = blocks.vectors
        while vectors:
            first = start
            start = stop & (-vectors * lanes)
            with e.range(first, start, vectors * lanes) as column:
                multiply(column, vectors)
            vectors //= 2

    return emitter.helper("piipiiipii", body)


def _dot_pairs(a: Vec, b: Vec, total: Vec) -> Vec:
    """LLVM takes the pairs as int32 too, and llvmlite has no type for bfloat16."""
    operands = [total.ir, a.bits.ir, b.bits.ir]
    return total.like(declared(total.builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, operands))


def thin_multiplier(emitter: Emitter, operand: Operand) -> Callable[..., None]:
    """Return `multiply(a, a_pitch, rows, *b, depth, columns, c, c_pitch, adds)` for at most `THIN_ROWS`.

    So few rows cannot repay packing: the time goes in reading `b`, so it is read once, where it lies.
    """

    def body(e: Emitter, *arguments: Vec) -> None:
        a, a_pitch, rows, origin, down, across, depth, columns, c, c_pitch, adds = e.arguments
        wide = dtypes.widened(operand.dtype)
        left = Matrix(a, a_pitch, wide.itemsize)
        right = Matrix(origin, down, across)
        out = Matrix(c, c_pitch, wide.itemsize)
        with e.when(adds.equals(0)), e.range(0, rows) as row, e.range(0, columns, e.lanes(wide)) as column:
            out.at(row, column).origin.store(e.constant(0, wide, e.lanes(wide)))
        (_dots if operand.order == BY_COLUMNS else _scaled_rows)(e, operand, left, right, out, rows, depth, columns)

    return emitter.helper("piipiiiipii", body)


def _scaled_rows(
    e: Emitter, operand: Operand, a: Matrix, b: Matrix, c: Matrix, rows: Vec, depth: Vec, columns: Vec
) -> None:
    """Add multiples of the rows of `b`, several at a time, to each row of `c`."""
    wide = dtypes.widened(operand.dtype)
    if operand.order == BY_ROWS:
        b = Matrix(b.origin, b.row_stride, operand.dtype.itemsize)

    # The factors are copied together, because far apart in `a` they could all fall in one set of the cache.
    factors = Matrix(e.stack(THIN_ROWS * _STREAMS * wide.itemsize), _STREAMS * wide.itemsize, wide.itemsize)

    def add(ks: Sequence[Vec]) -> None:
        with e.range(0, rows) as row:
            for stream, k in enumerate(ks):
                factors.at(row, stream).origin.store(a.at(row, k).origin.load(wide))

        def body(column: Vec, lanes: int, mask: Mask) -> None:
            for k in ks:
                (b.at(k, column).origin + ahead).prefetch()
            lines = [load_along_row(e, operand, b.at(k, column), lanes, mask) for k in ks]
            with e.range(0, rows) as row:
                place = c.at(row, column).origin
                total = place.load(wide, lanes)
                for stream, line in enumerate(lines):
                    total = factors.at(row, stream).origin.load(wide).fma(line, total)
                place.store(total)

        e.sweep(0, columns, e.lanes(wide), LINE // e.target.blocks.vector, body)

    # With very few rows, a short distance reads about a tenth faster. With 16 it is a fifth slower.
    near = select(rows > 4, _AHEAD // 2, e.int(_AHEAD // 8))
    ahead = select(columns * operand.dtype.itemsize > _AHEAD, near, e.int(b.row_stride))
    length = depth // _STREAMS
    with e.range(0, length) as k:
        add([k + stream * length for stream in range(_STREAMS)])
    with e.range(length * _STREAMS, depth) as k:
        add([k])


def _dots(e: Emitter, operand: Operand, a: Matrix, b: Matrix, c: Matrix, rows: Vec, depth: Vec, columns: Vec) -> None:
    """Take the dot products of some rows of `a` with some columns of `b`, all of which stay in registers."""
    wide = dtypes.widened(operand.dtype)
    size = operand.dtype.itemsize
    lanes = e.lanes(wide)
    length = (columns + (_STREAMS - 1)) // _STREAMS

    def block(first: Vec, top: Vec, height: int, ahead: Callable[[Vec], Vec]) -> None:
        chosen = [first + stream * length for stream in range(_STREAMS)]
        starts = [b.at(0, column.at_most(columns - 1)).origin for column in chosen]
        lefts = [a.at((top + row).at_most(rows - 1), 0).origin for row in range(height)]
        sums = [[Variable(e.constant(0, wide, lanes)) for _ in starts] for _ in lefts]

        def body(k: Vec, lanes: int, mask: Mask) -> None:
            xs = [(left + k * wide.itemsize).load(wide, lanes, mask) for left in lefts]
            for stream, start in enumerate(starts):
                (start + ahead(k * size)).prefetch(2)
                y = (start + k * size).load(operand.dtype, lanes, mask)
                for x, totals in zip(xs, sums, strict=True):
                    totals[stream].value = x.fma(y, totals[stream].value)

        e.sweep(0, depth, lanes, 1, body)
        for row, totals in enumerate(sums):
            with e.when(top + row < rows):
                for column, total in zip(chosen, _totals([x.value for x in totals]), strict=True):
                    place = c.at(top + row, column).origin
                    place.store(place.load(wide) + total)

    with e.when(rows.equals(1)), e.range(0, length) as first:
        block(first, e.int(0), 1, lambda at: at + e.int(b.column_stride).at_most(_AHEAD))
    with e.when(rows > 1):
        # The columns are read once for each block of rows, and each of those fetches a share of the next columns.
        height = e.target.blocks.dots
        halvings = select(rows > 2 * height, 2, (rows > height).to(dtypes.int64))
        with e.range(0, length) as first, e.range(0, rows, height) as top:
            share = e.int(b.column_stride) + ((top // height).at_most(3) * depth * size >> halvings)
            block(first, top, height, lambda at: share + (at >> halvings))


def _totals(vectors: list[Vec]) -> list[Vec]:
    """Return the sum of each vector's lanes. Folding them together takes a third of the steps."""
    joined = concatenated(vectors)
    while joined.lanes > len(vectors):
        joined = joined.shuffle(range(0, joined.lanes, 2)) + joined.shuffle(range(1, joined.lanes, 2))
    return [joined.shuffle([at]) for at in range(len(vectors))]
