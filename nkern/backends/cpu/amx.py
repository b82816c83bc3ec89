"""The register tile of a bfloat16 matmul, on Intel's matrix unit.

AMX has eight registers of 16 rows by 64 bytes. Four hold a 32 x 32 tile of sums, two the left operand and two the
right. Both operands are packed in pairs, as for `vdpbf16ps`, and padded with zeros to a multiple of 16 of those.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator

from llvmlite import ir

from nkern.backends.cpu.emitter import LINE, Emitter, Pointer
from nkern.backends.llvm.flow import Int
from nkern.backends.llvm.vectors import Vec, constant, declared
from nkern.infer import dtypes

SIDE, _FETCHED = 16, 4
# Up to this many columns, packing a strip costs more than it gains.
NARROW = 128
# The register for each quarter of the sums, and the first of each operand's two.
_SUMS = {(0, 0): 0, (0, 1): 1, (1, 0): 2, (1, 1): 3}
_LEFT = 4
_RIGHT = 6
# For `ldtilecfg`: palette 1, then each register's bytes in a row, as uint16, and then its rows.
_CONFIGURATION = [1, *[0] * 15, *[LINE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18


@functools.cache
def is_granted() -> bool:
    """Ask Linux to let this process use the registers. That enlarges its signal frames, so ask only at need."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def instruction(e: Emitter, name: str, registers: tuple[int, ...], *memory: Pointer | Int) -> None:
    """Write one, given its registers' numbers and any address and stride."""
    declared(e.builder, f"llvm.x86.{name}", ir.VoidType(), [*map(ir.IntType(8), registers), *e.values(memory)])


@contextlib.contextmanager
def configured(e: Emitter) -> Iterator[None]:
    """Write code that uses the registers. Other libraries shape them differently, so nothing is kept between uses."""
    configuration = e.stack(LINE)
    configuration.store(constant(e.builder, _CONFIGURATION, dtypes.uint8, LINE))
    instruction(e, "ldtilecfg", (), configuration)
    yield
    instruction(e, "tilerelease", ())


def strip_multiplier(emitter: Emitter) -> Callable[..., None]:
    """Return a function like that of `tiles.strip_multiplier`, for strips of 32 rows. Its depth counts pairs.

    It also takes the parts of the matrix from which the next strip will be packed, and fetches that meanwhile.
    """

    def body(e: Emitter, *arguments: Vec) -> None:
        a, a_pitch, _, panels, panel_pitch, depth, columns, c, c_pitch, adds, upcoming, down, across = e.arguments
        # One stride is an element's, and the other leads to the next line.
        apart = down + across - 2
        with configured(e), e.range(0, columns, 2 * SIDE) as column:
            index = column // (2 * SIDE)
            panel = panels + index * panel_pitch
            places = {r: c + i * SIDE * c_pitch + (column * 4 + j * LINE) for (i, j), r in _SUMS.items()}
            with e.when(adds.equals(0)):
                for register in places:
                    instruction(e, "tilezero", (register,))
            with e.when(adds.differs(0)):
                for register, place in places.items():
                    instruction(e, "tileloaddt164", (register,), place, c_pitch)
            with e.range(0, depth, SIDE) as k:
                # This step's 32 x 32 of the next strip is 32 lines, of which the first panels fetch a few each.
                with e.when((index < 2 * SIDE // _FETCHED) & (columns > 2 * SIDE)):
                    for line in range(_FETCHED):
                        (upcoming + k * 2 * across + (index * _FETCHED + line) * apart).prefetch(2)
                for (i, j), register in _SUMS.items():
                    if j == 0:
                        instruction(e, "tileloadd64", (_LEFT + i,), a + i * SIDE * a_pitch + k * 4, a_pitch)
                    if i == 0:
                        # The hint keeps the panels from pushing the strip out of L1.
                        instruction(e, "tileloaddt164", (_RIGHT + j,), panel + (k * 2 + j) * LINE, 2 * LINE)
                    instruction(e, "tdpbf16ps", (register, _LEFT + i, _RIGHT + j))
            for register, place in places.items():
                instruction(e, "tilestored64", (register,), place, c_pitch)

    return emitter.helper("piipiiipiipii", body)
