"""A step of a plan, made ready for a GPU: each call fills in the addresses, and queues the work."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nkern.backends.buffer_map import Location
from nkern.backends.cuda import driver, loader
from nkern.backends.cuda.bodies import SCATTERED, THREADS, VALUE, WARP, WIDEST, Body, Code, Scatter
from nkern.backends.cuda.fitting import Fit, fits
from nkern.backends.cuda.rewriting import Gemm, rewritten
from nkern.backends.cutting import pieces_of
from nkern.backends.interface import BoundStep, Frame
from nkern.backends.passes import UNIT
from nkern.infer.ir.steps import Kernel, ParallelStep, RowStep, ScatterStep
from nkern.infer.ir.views import Buffer, BufferKind, View, aligned

# A run gives a table of addresses. A view lies at the sum of two of them, and an offset.
Locate = Callable[[View], Location]
Launch = Callable[[Sequence[int]], None]

_MOST_BLOCKS = 2**20
# The most different bodies in one kernel, which bounds the time to compile it.
_BODIES = 6
# The warps that a scatter aims at.
_SCATTER_WARPS = 4096


class _Member(NamedTuple):
    """A row program, and the most blocks of a launch that it may own."""

    kernel: RowStep
    blocks: int


class Launches(BoundStep):
    """The launches of one step. They need `scratch` bytes at the location `scratch_at`."""

    def __init__(self, step: Kernel, locate: Locate, scratch_at: Location) -> None:
        self.scratch = 0
        self._locate_in_plan = locate
        self._scratch_at = scratch_at
        self._scratch_offsets: dict[Buffer, int] = {}
        self._launches: list[Launch] = []

        blocks = step.estimate.blocks if isinstance(step, ParallelStep) else [_MOST_BLOCKS]
        sharing: dict[Body, list[_Member]] = {}
        for kernel, count in zip(step.members, blocks, strict=True):
            parts = rewritten(kernel)
            if len(blocks) > 1 and len(parts) == 1 and isinstance(kernel, RowStep):
                fit = fits(kernel, True)[0]
                if fit.threads == THREADS:
                    sharing.setdefault(fit.body, []).append(_Member(kernel, count))
                    continue
            self._launches += map(self._alone, parts)

        by_body = list(sharing.values())
        for first in range(0, len(by_body), _BODIES):
            members = [member for alike in by_body[first : first + _BODIES] for member in alike]
            launch = _Rows(members, self._locate) if len(members) > 1 else self._alone(members[0].kernel)
            self._launches.append(launch)

    def _locate(self, view: View) -> Location:
        if view.buffer.kind is not BufferKind.SCRATCH:
            return self._locate_in_plan(view)
        if view.buffer not in self._scratch_offsets:
            self._scratch_offsets[view.buffer] = self.scratch
            self.scratch += aligned(view.buffer.nbytes, "cuda")
        array, shift, start = self._scratch_at
        return array, shift, start + self._scratch_offsets[view.buffer] + view.offset

    def _alone(self, part: Kernel | Gemm) -> Launch:
        if isinstance(part, Gemm):
            return functools.partial(_multiply, part, list(map(self._locate, part.views)))
        if isinstance(part, ScatterStep):
            return _scatter(part, self._locate)
        assert isinstance(part, RowStep)
        return _Rows([_Member(part, _MOST_BLOCKS)], self._locate)

    def run(self, frame: Frame) -> None:
        for launch in self._launches:
            launch(frame.device_table)

    def queue(self, table: Sequence[int]) -> None:
        """Queue the work outside any plan, given a table of addresses."""
        for launch in self._launches:
            launch(table)


def _addresses(locations: Sequence[Location], table: Sequence[int]) -> list[int]:
    return [table[array] + table[shift] + offset for array, shift, offset in locations]


def _multiply(gemm: Gemm, locations: Sequence[Location], table: Sequence[int]) -> None:
    *batch, m, k = gemm.views[0].shape
    n = gemm.views[1].shape[-1]
    driver.multiply(_addresses(locations, table), gemm.layouts, math.prod(batch), m, k, n)


def _scatter(kernel: ScatterStep, locate: Locate) -> Launch:
    """Each warp adds some columns of one batch item, into its group's share of the result's rows."""
    _, values, result = kernel.views
    locations = list(map(locate, kernel.views))
    result_bytes = result.size * result.dtype.itemsize
    batch, items, width = values.shape
    rows = result.shape[1]
    warps_in_group = batch * pieces_of(width, SCATTERED)
    most_groups = max(min(_SCATTER_WARPS // warps_in_group, rows, items), 1)
    # The kernel needs a power of two.
    groups = 1 << (most_groups.bit_length() - 1)
    blocks = min(pieces_of(warps_in_group * groups * WARP, THREADS), _MOST_BLOCKS)
    function = loader.load(Code((Scatter(values.dtype),)))

    def launch(table: Sequence[int]) -> None:
        addresses = _addresses(locations, table)
        driver.clear(addresses[-1], result_bytes)
        parameters = [batch, items, width, rows, groups]
        for address, view in zip(addresses, kernel.views, strict=True):
            parameters += address, *view.strides
        driver.launch(function, blocks, THREADS, parameters)

    return launch


def choose(kernels: Sequence[RowStep], is_aligned: bool, architecture: tuple[int, int]) -> tuple[Code, list[Fit]]:
    """Return the best code for some row programs in one launch that spills no registers, and how it runs each."""
    options = [fits(kernel, is_aligned) for kernel in kernels]
    for choice in range(max(map(len, options))):
        chosen = [each[min(choice, len(each) - 1)] for each in options]
        bodies = tuple(sorted({fit.body for fit in chosen}, key=repr))
        is_tabled = len(chosen) > 1 or bodies[0].parameters > driver.MAX_PARAMETERS
        code = Code(bodies, chosen[0].threads, is_tabled)
        if not loader.spills(code, architecture):
            break
    return code, chosen


def listing(kernel: Kernel, architecture: tuple[int, int]) -> Iterator[str]:
    """Yield the PTX of each of a kernel's launches."""
    for part in rewritten(kernel):
        if isinstance(part, Gemm):
            yield "// A matrix multiplication, by cuBLAS."
        elif isinstance(part, RowStep):
            code, _ = choose([part], True, architecture)
            yield loader.compiled(code, architecture).ptx
        else:
            yield loader.compiled(Code((Scatter(part.views[1].dtype),)), architecture).ptx


@dataclass
class _Form:
    """A loaded kernel, and its parameters, of which a run fills in some.

    Attributes:
        pointers: the position among the parameters, and the location, of each operand in the GPU's memory.
        values: the same, and its bytes, for each that is one number on the host.
    """

    function: int
    code: Code
    blocks: int = 0
    parameters: list[int] = field(default_factory=list)
    pointers: list[tuple[int, int, int, int]] = field(default_factory=list)
    values: list[tuple[int, int, int, int, int]] = field(default_factory=list)


class _Rows:
    """Row programs in one launch. Wide loads are used if a run's addresses are aligned for them."""

    def __init__(self, members: Sequence[_Member], locate: Locate) -> None:
        self._members = members
        self._locate = locate
        # The entries of a run's table that the wide loads depend on.
        self._wide_entries: set[int] = set()
        self._wide = self._form(True)

    @functools.cached_property
    def _narrow(self) -> _Form:
        return self._form(False)

    def _form(self, is_aligned: bool) -> _Form:
        kernels = [member.kernel for member in self._members]
        code, chosen = choose(kernels, is_aligned, driver.own_architecture())
        form = _Form(loader.load(code), code)
        if code.is_tabled:
            form.parameters += [0] * 4 * len(chosen)
        for index, (fit, member) in enumerate(zip(chosen, self._members, strict=True)):
            blocks = min(fit.blocks, member.blocks)
            if code.is_tabled:
                row = (form.blocks, blocks, code.bodies.index(fit.body), len(form.parameters))
                form.parameters[4 * index : 4 * index + 4] = row
            self._add_parameters(form, fit)
            form.blocks += blocks
        return form

    def _add_parameters(self, form: _Form, fit: Fit) -> None:
        form.parameters += fit.views[0].shape
        for view, access in zip(fit.views, fit.body.access, strict=True):
            at = len(form.parameters)
            form.parameters.append(0)
            if view.buffer.data is not None:
                form.parameters[at] = _bits(view.buffer.data.tobytes())
            elif view.buffer.kind is BufferKind.COUNTER:
                form.parameters[at] = view.offset
            elif access == VALUE:
                form.values.append((at, *self._locate(view), view.dtype.itemsize))
            else:
                array, shift, offset = self._locate(view)
                form.pointers.append((at, array, shift, offset))
                if access == UNIT and fit.body.lanes > 1:
                    self._wide_entries.update((array, shift))
            if access != VALUE:
                form.parameters += view.strides

    def __call__(self, table: Sequence[int]) -> None:
        form = self._narrow if any(table[entry] % WIDEST for entry in self._wide_entries) else self._wide
        parameters = form.parameters.copy()
        for at, array, shift, offset in form.pointers:
            parameters[at] = table[array] + table[shift] + offset
        for at, array, shift, offset, size in form.values:
            parameters[at] = _bits(ctypes.string_at(table[array] + table[shift] + offset, size))
        if form.code.is_tabled:
            # A copy from pageable memory has been staged by the time that it returns, and the pool frees in order.
            staged = ctypes.create_string_buffer(8 * len(parameters))
            struct.pack_into(f"{len(parameters)}q", staged, 0, *parameters)
            _owner, address = driver.allocate(len(staged))
            driver.copy(address, ctypes.addressof(staged), len(staged))
            parameters = [address, len(self._members)]
        driver.launch(form.function, form.blocks, form.code.threads, parameters)


def _bits(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
