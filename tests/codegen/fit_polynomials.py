"""Fits the coefficients of the functions in nkern/codegen. Run it to print them."""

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


def main():
    for degree in (4, 10):
        print("quantile", *fit_ratio(quantile_ratio, mp.mpf(0), mp.sqrt(1 + 63 * mp.log(2)) - 1, degree))
    half = mp.log(2) / 2 * mp.mpf("1.001")
    top = ((mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)) ** 2
    for name, exp_degree, log_degree, erf_degree, erf_end in [("float32", 4, 2, 8, 4), ("float64", 10, 6, 24, 6)]:
        print(name)
        print(
            "exp", *fit(lambda r: (mp.expm1(r) - r) / r**2, lambda r: r * r / abs(mp.expm1(r)), -half, half, exp_degree)
        )
        print("log", *fit(lambda z: (2 * mp.atanh(z**0.5) / z**0.5 - 2) / z, lambda z: z / 2, 0, top, log_degree))
        ratio, weight = lambda x: mp.log(mp.erfc(x)) / x, lambda x: x * mp.erfc(x) / mp.erf(x)
        print("erf", *fit(ratio, weight, mp.mpf(0), mp.mpf(erf_end), erf_degree))
    print("float32 ndtr")
    print("tail", *fit(lambda x: (mp.log(mp.ncdf(-x), 2) + 1) / x, lambda x: x * mp.ncdf(-x), mp.mpf(0), mp.mpf(6), 6))
    print("exp2", *fit(lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, mp.mpf(-0.5), mp.mpf(0.5), 4))


if __name__ == "__main__":
    main()
