"""Seeded random programs of Python loops, as source text that runs on NumPy's arrays and on tensors alike.

A program has three matrices `a`, `b` and `c`, a vector `v` and a run-time number `r`. No statement lets them grow fast.
"""

from programs import number, pick

# X, Y and Z stand for the matrices in some order. `t` counts the steps.
STEPS = [
    "X[1:-1, 1:-1] = 0.25 * (Y[2:, 1:-1] + Y[:-2, 1:-1] + Y[1:-1, 2:] + Y[1:-1, :-2])",
    "X[1:-1, 1:-1] = 0.25 * (X[2:, 1:-1] + X[:-2, 1:-1] + X[1:-1, 2:] + X[1:-1, :-2])",
    "X[1:, :] += r * (Y[:-1, :] - X[1:, :])",
    "X[::2, ::-1] = 0.5 * Y[::2]",
    "X = 0.5 * X + 0.25 * Y",
    "X = 0.5 * (xp.roll(X, 1, 0) + xp.roll(Y, -1, 1))",
    "X = X * (t % 3 + 2) / 8 + 1 / (t + 2)",
    "X = 0.5 * X + (r * t) / 64",
    "X = X - X.mean(axis=0) * 0.5",
    "X = xp.tanh(X + s)",
    "X = 0.5 * X + xp.tanh(Y @ w)",
    "X = 0.5 * X + xp.arange(m) / m",
    "X, Y = Y, X",
    "X, Y, Z = Y, Z, X",
    "X[t % n] = v",
    "X[0, :] = t / 16",
    "X[:, (t * t) % m] = 0.5 * Y[:, t % m]",
    "X[t % n, t % m] = s",
    "v = 0.5 * v + X[(2 * t) % n] / 4",
    "v[t % m] = Y[0, -1]",
    "s = 0.5 * s + (X * Y).mean()",
    "kept.append(X[1] * 2)",
    "totals.append((X * X).mean())",
    "if t % 11 == 5: kept.append(X[0] + 1)",
    "if t == 9: X = X * 0.5",
    "for i in range(1, n): X[i] = 0.5 * X[i - 1] + 0.25 * Y[i]",
    "for j in range(m - 2, -1, -1): X[1:-1, j] = 0.5 * X[1:-1, j + 1] + 0.25 * v[j]",
    "for i in range(1, n): X[i, t % m] = 0.5 * (X[i - 1, t % m] + s)",
    "for j in range(t % m): v[j] = 0.5 * (v[j] + v[j + 1])",
    "for j in range(1, m): v[j] = 0.5 * (X[0, :j] * v[:j]).mean()",
]


def random_source(rng, steps=STEPS):
    """Return the text of `program(xp, a, b, c, v, w, r)`, which gives a list of arrays."""
    lines = ["def program(xp, a, b, c, v, w, r):", "    n, m = a.shape", "    s, kept, totals = v[0] * 1, [v * 1], []"]
    for _ in range(number(rng, 1, 2)):
        lines.append(f"    for t in range({number(rng, 8, 20)}):")
        for _ in range(number(rng, 1, 4)):
            names = dict(zip("XYZ", rng.permutation(list("abc")), strict=True))
            lines.append(" " * 8 + pick(rng, steps).translate(str.maketrans(names)))
    lines.append("    return [a, b, c, v, xp.stack(kept), sum(totals[::-1], s)]")
    return "\n".join(lines)


def compiled(source):
    namespace = {"__name__": "loop_program"}
    exec(compile(source, "loop_program.py", "exec"), namespace)
    return namespace["program"]


def random_arguments(rng):
    n, m = number(rng, 4, 12), number(rng, 4, 12)
    return [*rng.random((3, n, m)), rng.random(m), rng.random((m, m)) / m]
