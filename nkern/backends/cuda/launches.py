"""A step of a plan, made ready for a GPU: each call fills in the addresses, and queues the work."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nkern.backends.cuda import driver, loader
from nkern.backends.cuda.bodies import SCATTERED, THREADS, VALUE, WARP, WIDEST, Body, Code, Scatter
from nkern.backends.cuda.fitting import Fit, fits
from nkern.backends.cuda.rewriting import Product, rewritten
from nkern.backends.cutting import SCRATCH
from nkern.backends.passes import UNIT
from nkern.infer.ir.views import Buffer, View
from nkern.infer.passes.buffers import aligned
from nkern.infer.passes.steps import Kernel, Parallel

# A call gives a list of addresses. A view lies at the sum of two of them, and an offset.
Place = Callable[[View], tuple[int, int, int]]
Action = Callable[[Sequence[int]], None]

_MOST_BLOCKS = 2**20
# The most different bodies in one kernel, which bounds the time to compile it; and the warps that a scatter aims at.
_BODIES, _SCATTERERS = 6, 4096


class Queued:
    """The launches of one step.

    Attributes:
        scratch: the bytes that it needs at the address that `scratch_at` places.
    """

    def __init__(self, step: Kernel, place: Place, scratch_at: tuple[int, int, int]) -> None:
        self.scratch = 0
        homes: dict[Buffer, int] = {}

        def located(view: View) -> tuple[int, int, int]:
            if view.buffer.kind != SCRATCH:
                return place(view)
            if view.buffer not in homes:
                homes[view.buffer], self.scratch = self.scratch, self.scratch + aligned(view.buffer.nbytes, "cuda")
            return *scratch_at[:2], scratch_at[2] + homes[view.buffer] + view.offset

        self._place, self._actions = located, list[Action]()
        blocks = step.estimate.blocks if isinstance(step, Parallel) else [_MOST_BLOCKS]
        shared: dict[Body, list[tuple[Kernel, int]]] = {}
        for member, count in zip(step.members, blocks, strict=True):
            parts = rewritten(member)
            if len(blocks) > 1 and len(parts) == 1 and (fit := fits(member, True)[0]).threads == THREADS:
                shared.setdefault(fit.body, []).append((member, count))
            else:
                self._actions += map(self._alone, parts)
        groups = list(shared.values())
        for first in range(0, len(groups), _BODIES):
            members = [member for group in groups[first : first + _BODIES] for member in group]
            self._actions.append(_Rows(members, located) if members[1:] else self._alone(members[0][0]))

    def _alone(self, part: Kernel | Product) -> Action:
        if isinstance(part, Product):
            return functools.partial(_multiply, part, list(map(self._place, part.views)))
        if part.kind == "scatter_add":
            return _Scatter(part, self._place)
        return _Rows([(part, _MOST_BLOCKS)], self._place)

    def __call__(self, addresses: Sequence[int]) -> None:
        for action in self._actions:
            action(addresses)


def _multiply(product: Product, places: Sequence[tuple[int, int, int]], addresses: Sequence[int]) -> None:
    (*batch, m, k), n = product.views[0].shape, product.views[1].shape[-1]
    found = [addresses[array] + addresses[shift] + offset for array, shift, offset in places]
    driver.multiply(found, product.layouts, math.prod(batch), m, k, n)


class _Scatter:
    def __init__(self, kernel: Kernel, place: Place) -> None:
        self._views, self._places = kernel.views, list(map(place, kernel.views))
        (batch, _, width), rows = kernel.views[1].shape, kernel.views[2].shape[1]
        across = batch * -(-width // SCATTERED)
        groups = 1 << max(min(_SCATTERERS // across, rows, kernel.views[1].shape[1]), 1).bit_length() - 1
        self._extents = (*kernel.views[1].shape, rows, groups)
        self._blocks = min(-(-across * groups * WARP // THREADS), _MOST_BLOCKS)
        self._function = loader.load(Code((Scatter(kernel.views[1].dtype),)))

    def __call__(self, addresses: Sequence[int]) -> None:
        found = [addresses[array] + addresses[shift] + offset for array, shift, offset in self._places]
        driver.clear(found[2], self._views[2].size * self._views[2].dtype.itemsize)
        operands = [number for at, view in zip(found, self._views, strict=True) for number in (at, *view.strides)]
        driver.launch(self._function, self._blocks, THREADS, [*self._extents, *operands])


def choose(kernels: Sequence[Kernel], is_aligned: bool, architecture: tuple[int, int]) -> tuple[Code, list[Fit]]:
    """Return the best code for some row programs in one launch that spills no registers, and how it runs each."""
    options = [fits(kernel, is_aligned) for kernel in kernels]
    for choice in range(max(map(len, options))):
        chosen = [each[min(choice, len(each) - 1)] for each in options]
        bodies = tuple(sorted({fit.body for fit in chosen}, key=repr))
        code = Code(bodies, chosen[0].threads, len(chosen) > 1 or bodies[0].parameters > driver.MAX_PARAMETERS)
        if not loader.spills(code, architecture):
            break
    return code, chosen


class _Form(NamedTuple):
    """A kernel's function and parameters, and for those that vary their position and place. A value also has a size."""

    function: int
    code: Code
    blocks: int
    parameters: list[int]
    pointers: list[tuple[int, int, int, int]]
    values: list[tuple[int, int, int, int, int]]


class _Rows:
    """Row programs in one launch, each with at most so many blocks. Wide loads are used if the addresses allow."""

    def __init__(self, members: Sequence[tuple[Kernel, int]], place: Place) -> None:
        self._members, self._place = members, place
        self._wide_slots: set[int] = set()
        self._wide = self._form(True)

    @functools.cached_property
    def _narrow(self) -> _Form:
        return self._form(False)

    def _form(self, is_aligned: bool) -> _Form:
        kernels = [kernel for kernel, _ in self._members]
        code, chosen = choose(kernels, is_aligned, driver.architecture(driver.activate()))
        bodies, is_tabled = code.bodies, code.is_tabled
        form = _Form(loader.load(code), code, 0, [0] * (4 * len(chosen) * is_tabled), [], [])
        for index, (fit, (_, most)) in enumerate(zip(chosen, self._members, strict=True)):
            blocks = min(fit.blocks, most)
            if is_tabled:
                form.parameters[4 * index : 4 * index + 4] = (
                    form.blocks,
                    blocks,
                    bodies.index(fit.body),
                    len(form.parameters),
                )
            self._append(form, fit)
            form = form._replace(blocks=form.blocks + blocks)
        return form

    def _append(self, form: _Form, fit: Fit) -> None:
        form.parameters.extend(fit.views[0].shape)
        for view, access in zip(fit.views, fit.body.access, strict=True):
            at, data = len(form.parameters), view.buffer.data
            if data is not None or view.buffer.kind == "counter":
                form.parameters.append(view.offset if data is None else _bits(data.tobytes()))
            elif access == VALUE:
                form.parameters.append(0)
                form.values.append((at, *self._place(view), view.dtype.itemsize))
            else:
                form.parameters.append(0)
                form.pointers.append((at, *(place := self._place(view))))
                self._wide_slots.update(place[:2] if access == UNIT and fit.body.lanes > 1 else ())
            form.parameters.extend(view.strides if access != VALUE else ())

    def __call__(self, addresses: Sequence[int]) -> None:
        form = self._narrow if any(addresses[slot] % WIDEST for slot in self._wide_slots) else self._wide
        parameters = form.parameters.copy()
        for at, array, shift, offset in form.pointers:
            parameters[at] = addresses[array] + addresses[shift] + offset
        for at, array, shift, offset, size in form.values:
            parameters[at] = _bits(ctypes.string_at(addresses[array] + addresses[shift] + offset, size))
        if form.code.is_tabled:
            # A copy from pageable memory has been staged by the time that it returns, and the pool frees in order.
            table: Any = ctypes.create_string_buffer(8 * len(parameters))
            struct.pack_into(f"{len(parameters)}q", table, 0, *parameters)
            _owner, address = driver.allocate(len(table))
            driver.copy(address, ctypes.addressof(table), len(table))
            parameters = [address, len(self._members)]
        driver.launch(form.function, form.blocks, form.code.threads, parameters)


def _bits(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
