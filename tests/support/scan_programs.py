"""Seeded random scans, written once for NumPy and for nkern."""

from typing import NamedTuple

import numpy as np

# Each takes a namespace, two (rows, columns) operands, a square matrix and the step's number.
STEPS = {
    "product": lambda xp, a, b, w, i: xp.tanh(a @ w) + b,
    "gram": lambda xp, a, b, w, i: a @ (b.T @ a) / 8,
    "sum": lambda xp, a, b, w, i: a + b,
    "gate": lambda xp, a, b, w, i: xp.sin(a) * b,
    "same": lambda xp, a, b, w, i: a,
    "flipped": lambda xp, a, b, w, i: a[::-1, ::-1],
    "rolled": lambda xp, a, b, w, i: xp.roll(a, 1, axis=0) - b / 2,
    "shifted": lambda xp, a, b, w, i: xp.concatenate([a[:, 1:], b[:, :1]], axis=1),
    "centred": lambda xp, a, b, w, i: a - xp.mean(b, axis=0),
    "scaled": lambda xp, a, b, w, i: a / (1 + xp.sum(b * b)),
    "spread": lambda xp, a, b, w, i: xp.broadcast_to(xp.sum(a, axis=0) / 4, b.shape),
    "running": lambda xp, a, b, w, i: xp.cumsum(a, axis=0) / 4,
    "largest": lambda xp, a, b, w, i: b - xp.max(a, axis=1, keepdims=True),
    "looked up": lambda xp, a, b, w, i: a * w[i % len(w)],
    "chosen": lambda xp, a, b, w, i: xp.where(i % 2 == 0, a, b),
    "invariant": lambda xp, a, b, w, i: xp.broadcast_to(xp.cos(w @ w)[0], a.shape),
    "constant": lambda xp, a, b, w, i: xp.ones_like(a),
    "assigned": lambda xp, a, b, w, i: _assigned(a, b),
}


def _assigned(a, b):
    a = a * 1
    a[:, 1:] += b[:, :-1] / 2
    return a


class Program(NamedTuple):
    """A body adds to a list of values, which starts with its carries, its rows and a captured tensor.

    Attributes:
        steps: each a name in `STEPS` or another program, and the positions of its two operands.
        carries, outputs: the positions of the body's results.
    """

    steps: list
    carries: list
    outputs: list
    reverse: bool

    def __call__(self, xp, scan, w, h, xs):
        """Return the last carries and the stacked outputs."""

        def body(carry, x):
            i, *values = carry
            values += [x, h]
            for step, a, b in self.steps:
                if isinstance(step, Program):
                    values.append(step(xp, scan, w, values[a], xp.stack([values[b], x]))[0])
                else:
                    values.append(STEPS[step](xp, values[a], values[b], w, i))
            return (i + 1, *(values[at] for at in self.carries)), [values[at] for at in self.outputs]

        first = [h, h / 2, h][: len(self.carries)]
        (_, *last), stacked = scan(body, (0, *first), xs, reverse=self.reverse)
        return [*last, *stacked]


def draw(rng, depth=1):
    """Return a program with so many levels of scans inside it at most."""
    carries = int(rng.integers(1, 4))
    count = carries + 2
    steps = []
    for _ in range(rng.integers(1, 6)):
        step = draw(rng, depth - 1) if depth and rng.random() < 0.1 else str(rng.choice(list(STEPS)))
        steps.append((step, *rng.integers(count, size=2).tolist()))
        count += 1
    following = rng.permutation([count - 1, *rng.integers(count, size=carries - 1)]).tolist()
    return Program(steps, following, rng.integers(count, size=rng.integers(3)).tolist(), bool(rng.integers(2)))


def arguments(rng):
    """Return a square matrix, a first carry and the rows."""
    length, rows, columns = rng.integers(1, 6, 3)
    return [rng.normal(size=shape) / 2 for shape in [(columns, columns), (rows, columns), (length, rows, columns)]]


def looped(f, carry, xs, reverse):
    """A scan in NumPy, of a body that gives a list of outputs."""
    order = -1 if reverse else 1
    ys = []
    for x in xs[::order]:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, [np.stack(column) for column in zip(*ys[::order], strict=True)]


def loss(xp, results):
    """Return a number that depends on each result."""
    return sum(xp.sum(xp.sin(x + at)) for at, x in enumerate(results))
