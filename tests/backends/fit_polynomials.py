"""Fits the coefficients of the functions in nkern/backends/cpu. Run it to print them."""

import mpmath as mp

mp.mp.dps = 100


def nodes(low, high, points):
    return [(low + high) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / points) for i in range(points)]


def least_squares(rows, targets, emphasis):
    columns = list(zip(*rows, strict=True))
    weighted = [[e * a for e, a in zip(emphasis, column, strict=True)] for column in columns]
    normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
    return list(mp.lu_solve(normal, mp.matrix([mp.fdot(a, targets) for a in weighted])))


def emphasised(emphasis, errors):
    worst = max(errors)
    return [e * error / worst + mp.mpf(10) ** -12 for e, error in zip(emphasis, errors, strict=True)]


def fit(function, weight, low, high, degree, points=240, rounds=25):
    """Approach the weighted minimax polynomial by Lawson's iteration: least squares, reweighted by the error."""
    xs = nodes(low, high, points)
    rows = [[weight(x) * x**k for k in range(degree + 1)] for x in xs]
    targets = [weight(x) * function(x) for x in xs]
    emphasis = [mp.mpf(1)] * points
    for _ in range(rounds):
        solution = least_squares(rows, targets, emphasis)
        errors = [abs(mp.fdot(row, solution) - target) for row, target in zip(rows, targets, strict=True)]
        emphasis = emphasised(emphasis, errors)
    return [float(c) for c in solution], float(max(errors))


def fit_ratio(function, low, high, degree, points=120, rounds=20):
    """Approach the ratio of polynomials of least relative error. Each round divides by the last one's denominator."""
    xs = nodes(low, high, points)
    ys = [function(x) for x in xs]
    emphasis, below = [mp.mpf(1)] * points, [mp.mpf(1)] * points
    for turn in range(rounds):
        rows = [
            [x**k / y / q for k in range(degree + 1)] + [-(x**k) / q for k in range(1, degree + 1)]
            for x, y, q in zip(xs, ys, below, strict=True)
        ]
        solution = least_squares(rows, [1 / q for q in below], emphasis)
        top, bottom = solution[: degree + 1], [1, *solution[degree + 1 :]]
        below = [mp.polyval(bottom[::-1], x) for x in xs]
        errors = [abs(mp.polyval(top[::-1], x) / q / y - 1) for x, y, q in zip(xs, ys, below, strict=True)]
        emphasis = emphasised(emphasis, errors) if turn > 3 else emphasis
    return [float(c) for c in top], [float(c) for c in bottom], float(max(errors))


def quantile_ratio(v):
    w = v * (v + 2)
    return mp.findroot(lambda x: mp.log(mp.erfc(x / mp.sqrt(2))) + w, w / (v + 1)) / w


def odd_series(function):
    """Return (function(x) / x - 1) / z in z = x**2, and the weight that makes its error the function's relative one."""
    return lambda z: (function(z**0.5) / z**0.5 - 1) / z, lambda z: z**1.5 / function(z**0.5)


def log_series(z):
    return (2 * mp.atanh(z**0.5) / z**0.5 - 2) / z


HALF_LN2, EIGHTH_TURN, LOG_END = mp.log(2) / 2 * mp.mpf("1.001"), mp.pi / 4 * mp.mpf("1.03"), mp.mpf(1) / 25
ERF = lambda x: mp.log(mp.erfc(x)) / x, lambda x: x * mp.erfc(x) / mp.erf(x)
# Each has its function, weight and interval, and its degrees for float32 and float64.
FITS = {
    "exp": (lambda r: (mp.expm1(r) - r) / r**2, lambda r: r * r / abs(mp.expm1(r)), -HALF_LN2, HALF_LN2, (4, 10)),
    "log": (log_series, lambda z: z / 2, 0, LOG_END, (2, 7)),
    "sin": (*odd_series(mp.sin), 0, EIGHTH_TURN**2, (2, 5)),
    "cos": (lambda z: (mp.cos(z**0.5) - 1 + z / 2) / z**2, lambda z: z * z, 0, EIGHTH_TURN**2, (2, 5)),
    "asin": (*odd_series(mp.asin), 0, 0.25, (4, 11)),
    "atan": (*odd_series(mp.atan), 0, 1, (7, 18)),
    "power": (lambda z: (log_series(z) - mp.mpf(2) / 3) / z, lambda z: z * z / 2, 0, LOG_END, (2, 7)),
}


def main():
    for at, size in enumerate((4, 8)):
        print(f"float{8 * size}")
        for name, (*problem, degrees) in FITS.items():
            print(name, *fit(*problem, degrees[at]))
        print("erf", *fit(*ERF, 0, (4, 6)[at], (8, 24)[at]))
        print("quantile", *fit_ratio(quantile_ratio, 0, mp.sqrt(1 + 63 * mp.log(2)) - 1, (4, 10)[at]))
    print("float32 ndtr")
    print("tail", *fit(lambda x: (mp.log(mp.ncdf(-x), 2) + 1) / x, lambda x: x * mp.ncdf(-x), mp.mpf(0), mp.mpf(6), 6))
    print("exp2", *fit(lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, mp.mpf(-0.5), mp.mpf(0.5), 4))


if __name__ == "__main__":
    main()
