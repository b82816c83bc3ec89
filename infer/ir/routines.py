"""The routines that a pass or a back end treats specially. Any other is only ever looked up by its name."""

import enum


class SpecialRoutine(enum.StrEnum):
    """Each equals the name that stored jobs hold."""

    # Applies a scalar op to complex numbers. It alone has a gradient rule.
    MAP = "map"
    # A running sum or product, which the CPU compiles.
    SCAN = "scan"
    # A Fourier transform, which the CPU compiles for most lengths.
    FFT = "fft"
    # These are distributed, and each has its own estimate of the traffic.
    CARRY = "carry"
    FETCH = "fetch"
    DELIVER = "deliver"

    __repr__ = str.__repr__
