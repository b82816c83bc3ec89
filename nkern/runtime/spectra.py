"""Completes eager second derivatives of eigenvalues and singular values at ties.

The limit at a tie depends on how the values' gradient was made from them. A traced job holds all of that, but an eager
call sees the gradient only as an operand. So the missing term is a step of its own on the tape, whose value is zero.
`infer.functions.spectra` has the mathematics.
"""

import functools

from nkern.infer.functions.spectra import Spectrum
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import astype, widen
from nkern.infer.primitives.movement import zeros
from nkern.runtime import dispatch, tape
from nkern.runtime.differentiation import Eager
from nkern.runtime.tensor import Tensor

_NAME = "grad of tied values"


def with_curvature(values: Tensor, matrix: object, spectrum: Spectrum) -> Tensor:
    """Return the values of a matrix, ready for a second derivative if two eager gradients of it are being taken."""
    if tape.sessions:
        matrix = dispatch.stacked(matrix)
    origin = tape.origin_of(matrix)
    if origin is None or len(origin.sessions & tape.sessions) < 2:
        return values
    assert isinstance(matrix, Tensor)
    a = tape.snapshot(matrix)
    kept = tape.snapshot(values)

    def pull(g: Tensor) -> list[Tensor | None]:
        if tape.origin_of(g) is None:
            return [g, None]
        zero = dispatch.call(_NAME, _zeros_like, [Eager().stopped(a)])
        tape.record_pull(zero, _NAME, [a], functools.partial(_missing_term, spectrum, a, kept, g))
        return [g, zero]

    result = tape.snapshot(values)
    tape.record_pull(result, _NAME, [kept, a], pull)
    return result


def _missing_term(spectrum: Spectrum, a: Tensor, values: Tensor, g: Tensor, direction: Tensor) -> list[Tensor | None]:
    probe = dispatch.call(_NAME, _probe, [Eager().stopped(values)], spectrum)
    response = Eager().gradient_for(a, g, probe)
    if response is None:
        return [None]
    return [dispatch.call(_NAME, _curvature_term, [a, values, g, response, direction], spectrum)]


def _zeros_like(a: Value) -> Value:
    return zeros(a.spec, a)


def _probe(values: Value, spectrum: Spectrum) -> Value:
    return astype(spectrum.probe(widen(values)), values.dtype)


def _curvature_term(a: Value, values: Value, g: Value, response: Value, direction: Value, spectrum: Spectrum) -> Value:
    return astype(spectrum.curvature_term(*map(widen, (a, values, g, response, direction))), a.dtype)
