"""Random time steps made of stencils, which NumPy and nkern both run, and limits under which small ones are blocked."""

import contextlib

import numpy as np
import pytest

from nkern.backends.cpu import sweep
from nkern.infer.passes import patches
from nkern.infer.passes.rerolling import stretches
from nkern.infer.passes.stencils import blocking, candidates

EXTENTS = {1: (150, 260), 2: (30, 60), 3: (18, 26)}


@contextlib.contextmanager
def blocking_small_grids(deepest=4, tile_bytes=1024, share=1):
    lowered = [
        (stretches, "_SLOW_OPS", 0),
        (stretches, "_LIGHT", 0),
        (candidates, "LEAST_BYTES", 1),
        (candidates, "LEAST_ITERATIONS", 2),
        (blocking, "DEEPEST", deepest),
        (blocking, "HALO_SHARE", share),
        (blocking, "LAG_SHARE", share),
        (blocking, "SLAB_BYTES", 64),
        (blocking, "LONG_ROW", 22),
        (sweep, "TILE_BYTES", tile_bytes),
        (sweep, "ROW_LINES", 2),
        (patches, "LEAST", 16),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for change in lowered:
            patch.setattr(*change)
        yield


@contextlib.contextmanager
def never_blocking():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "LEAST_BYTES", 2**62)
        yield


def sweeps_of(plan):
    return [step for step, _ in plan.listed if step.kind == "sweep"]


class StencilProgram:
    """Its `step(xp, fields, coefficient, x)` changes a list of fields. It only adds and multiplies, which is exact."""

    def __init__(self, rng):
        self._rng = rng
        ndim = int(rng.choice([1, 2, 2, 2, 3]))
        self.shape = tuple(int(n) for n in rng.integers(*EXTENTS[ndim], ndim))
        self.fields = int(rng.integers(1, 4))
        kinds = [self._interior, self._interior, self._rolled, self._alternate, self._padded]
        others = [self._boundary, self._boundary, self._swap, self._source, self._interior, self._scaled]
        others += [self._distant, self._fluxes, self._masked, self._profile, self._mirrored]
        makers = [self._pick(kinds), *(self._pick(others + kinds) for _ in range(rng.integers(0, 4)))]
        self.names = [maker.__name__ for maker in makers]
        self._statements = [maker() for maker in makers]

    def step(self, xp, fields, coefficient, x):
        for statement in self._statements:
            statement(xp, fields, coefficient, x)
        return fields

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _field(self):
        return int(self._rng.integers(self.fields))

    def _terms(self, radius):
        """Return two or three fields, each with an offset along every axis."""
        offsets = self._rng.integers(-radius, radius + 1, (self._rng.integers(2, 4), len(self.shape)))
        return [(self._field(), tuple(offset)) for offset in offsets.tolist()]

    def _window(self, radius, offset=None, step=1):
        offset = offset or (0,) * len(self.shape)
        return tuple(slice(radius + at, n - radius + at, step) for at, n in zip(offset, self.shape, strict=True))

    def _interior(self, step=1):
        radius = self._pick([1, 1, 2])
        target, terms, is_weighted = self._field(), self._terms(radius), self._pick([False, True])
        weight_offset = self._terms(radius)[0][1]

        def statement(xp, fields, coefficient, x):
            first, *rest = (fields[at][self._window(radius, offset, step)] for at, offset in terms)
            weight = coefficient[self._window(radius, weight_offset, step)] if is_weighted else 0.4
            fields[target][self._window(radius, None, step)] = weight * sum(rest, first)

        return statement

    def _alternate(self):
        return self._interior(step=2)

    def _rolled(self):
        target, terms = self._field(), self._terms(self._pick([1, 2]))
        axes = [int(self._rng.integers(len(self.shape))) for _ in terms]

        def statement(xp, fields, coefficient, x):
            pairs = zip(terms, axes, strict=True)
            first, *rest = (xp.roll(fields[at], offset[axis], axis) for (at, offset), axis in pairs)
            fields[target] = 0.4 * sum(rest, first)

        return statement

    def _padded(self):
        target, terms, mode = self._field(), self._terms(1), self._pick(["constant", "edge", "wrap"])

        def statement(xp, fields, coefficient, x):
            padded = xp.pad(fields[terms[0][0]], 1, mode=mode)
            windows = (tuple(slice(1 + at, 1 + at + n) for at, n in zip(o, self.shape, strict=True)) for _, o in terms)
            first, *rest = (padded[window] for window in windows)
            fields[target] = 0.4 * sum(rest, first)

        return statement

    def _boundary(self):
        target, source = self._field(), self._field()
        before = (slice(None),) * int(self._rng.integers(len(self.shape)))
        edge, inner = self._pick([(0, 1), (-1, -2), (0, -2), (-1, 1), (0, None), (-1, None)])

        def statement(xp, fields, coefficient, x):
            fields[target][(*before, edge)] = x if inner is None else fields[source][(*before, inner)]

        return statement

    def _source(self):
        target = self._field()
        point = tuple(int(self._rng.integers(n)) for n in self.shape)

        def statement(xp, fields, coefficient, x):
            fields[target][point] += x

        return statement

    def _scaled(self):
        target, source = self._field(), self._field()

        def statement(xp, fields, coefficient, x):
            fields[target] = fields[source] * coefficient + x

        return statement

    def _distant(self):
        """Along one axis an element depends on far ones, so only the others can be blocked."""
        target, source, axis = self._field(), self._field(), int(self._rng.integers(len(self.shape)))
        distant = (*[slice(None)] * axis, self._pick([slice(None, None, -1), slice(3, 4)]))

        def statement(xp, fields, coefficient, x):
            fields[target] = 0.5 * (fields[target] + fields[source][distant])

        return statement

    def _fluxes(self):
        """The fluxes are read twice, so they are stored, and in a shape of their own."""
        target, axis = self._field(), int(self._rng.integers(len(self.shape)))
        before = (slice(None),) * axis

        def statement(xp, fields, coefficient, x):
            fluxes = xp.diff(fields[target], axis=axis) * coefficient[(*before, slice(1, None))]
            fields[target][(*before, slice(1, -1))] += xp.diff(fluxes, axis=axis)

        return statement

    def _masked(self):
        target, source = self._field(), self._field()

        def statement(xp, fields, coefficient, x):
            is_high = (fields[source].reshape(-1) > 0.2).reshape(self.shape)
            fields[target] = xp.where(is_high | xp.roll(is_high, 1, 0), fields[target].T.T, coefficient)

        return statement

    def _profile(self):
        target = self._field()
        line = tuple(self._pick([slice(None), slice(2, 3)]) for _ in self.shape)

        def statement(xp, fields, coefficient, x):
            fields[target] += x * coefficient[line]

        return statement

    def _mirrored(self):
        target = self._field()
        before = (slice(None),) * int(self._rng.integers(len(self.shape)))

        def statement(xp, fields, coefficient, x):
            fields[target][(*before, slice(2))] = -fields[target][(*before, slice(3, 1, -1))]

        return statement

    def _swap(self):
        order = self._rng.permutation(self.fields).tolist()

        def statement(xp, fields, coefficient, x):
            fields[:] = [fields[at] for at in order]

        return statement


def in_numpy(program, fields, coefficient, xs):
    fields = [np.copy(field) for field in fields]
    for x in xs:
        program.step(np, fields, coefficient, x)
    return fields
