"""What a GPU is asked to do, as plain data, so that neither a warm start nor a listing imports a compiler."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nkern.backends.cuda.gemm import Problem
from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir.views import View

WARP = 32
# The bytes of the widest load or store.
WIDEST = 16
# A kernel's parameters take at most 4 KiB.
MOST_WORDS = 500
# Kernels stride through their work, so no launch needs more blocks than this.
MOST_BLOCKS = 2**20

Architecture = tuple[int, int]
# Only this one has `wgmma`. Later ones do not.
WITH_WARPGROUPS = (9, 0)


class Parameter(NamedTuple):
    """A kernel's array of so many axes, or with None a number. A launch passes it as some int64 words.

    A number is one word, with its bits. An array is its address, its extents, and its strides in bytes.
    """

    dtype: DType
    axes: int | None = None

    @property
    def words(self) -> int:
        return 1 if self.axes is None else 1 + 2 * self.axes


@dataclass(frozen=True)
class Code:
    """All that determines a cubin: the kernel called `name` in a module of Numba-CUDA Python, and its types.

    Attributes:
        parameters: None if the kernel takes a pointer to its table, and finds its arguments there itself.
        threads: those in a block.
        cluster: the blocks that run together and see each other's shared memory.
        least_blocks: how many blocks must fit on a multiprocessor, which limits their registers.
        is_narrow: whether every extent and stride is from 0 to 2**31, so that an offset takes one multiplication.
        is_tabled: whether a launch passes only the address of its words, which are in the GPU's memory.
        from_table: for a kernel that is not tabled, the positions of the words that it reads from the GPU's memory
            all the same, so that a graph can change them. A launch then passes that address after the words.
        is_gated: whether a launch also passes an address and a count of faults, and does nothing if any is set.
    """

    text: str
    name: str
    parameters: tuple[Parameter, ...] | None
    threads: int
    cluster: int = 1
    is_narrow: bool = False
    is_tabled: bool = False
    least_blocks: int = 1
    from_table: tuple[int, ...] = ()
    is_gated: bool = False

    @property
    def entry(self) -> str:
        """Its name in the cubin, which NVIDIA's profilers show. PTX allows only these characters."""
        return "nkern_" + re.sub("[^A-Za-z0-9_]", "_", self.name)


class Launch(NamedTuple):
    """A kernel on some blocks, each with so many bytes of dynamic shared memory.

    Each argument is a view. One that `is_number` is passed by value.
    """

    code: Code
    blocks: int
    arguments: tuple[View, ...]
    shared_bytes: int = 0


class Clear(NamedTuple):
    """Sets every byte of a row-major view to zero."""

    view: View


class Target(NamedTuple):
    """What the commands for a step are chosen for.

    Attributes:
        is_aligned: whether each buffer begins at a multiple of `WIDEST`. One that the caller brings may not.
        spills: says whether a kernel would have too few registers.
        has_algorithm: says whether cuBLASLt can solve a problem. Only a GPU knows, so by default it is assumed.
    """

    architecture: Architecture
    is_aligned: bool
    spills: Callable[[Code], bool]
    has_algorithm: Callable[[Problem], bool] = lambda problem: True


def launch_of(
    text: str,
    name: str,
    blocks: int,
    threads: int,
    *arguments: View,
    cluster: int = 1,
    least_blocks: int = 1,
    shared_bytes: int = 0,
) -> Launch:
    """Return the launch of a kernel, whose types are those of its arguments."""
    parameters = tuple(map(parameter_of, arguments))
    is_narrow = all(0 <= n < 2**31 for x in arguments for n in (*x.shape, *x.strides))
    is_tabled = sum(parameter.words for parameter in parameters) > MOST_WORDS
    code = Code(text, name, parameters, threads, cluster, is_narrow, is_tabled, least_blocks=least_blocks)
    return Launch(code, blocks, arguments, shared_bytes)


def parameter_of(view: View) -> Parameter:
    return Parameter(view.dtype, None if is_number(view) else len(view.shape))


def is_number(view: View) -> bool:
    """Return whether an argument is passed by value: it has no axes, and is a constant or is on the host."""
    return not view.shape and (view.buffer.data is not None or view.buffer.device == "cpu")


def number(value: Scalar, dtype: DType = dtypes.int64) -> View:
    """Return the argument that passes a constant."""
    return View.constant(value, dtype, ())


@functools.cache
def handwritten(name: str, **constants: bool | int) -> str:
    """Return the text of a file in `kernels/`, with other values for some of the constants at its top."""
    text = (Path(__file__).parent / "kernels" / f"{name}.py").read_text(encoding="utf-8")
    for constant, value in constants.items():
        text, count = re.subn(rf"^{constant} = \w+$", f"{constant} = {value!r}", text, flags=re.MULTILINE)
        assert count == 1, f"{name} has no constant {constant}"
    return text
