"""Random sequences of NumPy statements, to be run by NumPy and by `nkern.numpy` and compared.

A statement is drawn, tried on NumPy's arrays, and kept as text. The variables that later statements read hold only
small multiples of a quarter, so that no rounding can change a mask or a position.
"""

import random
import re
import warnings
from typing import NamedTuple

import numpy as np

import nkern as nk
import nkern.numpy as xp

SMALL = [(5, 7), (7, 5), (7,), (5,), (5, 5), (2, 5, 7), (1, 7)]
# These lie on both sides of the sizes from which a kernel may take over, and from which a call is planned.
MEDIUM = [(47, 45), (45, 45), (45, 47), (45,), (47,)]
LARGE = [(129, 128), (127, 128), (128, 129), (128,), (129,)]
DTYPES = ["float64"] * 4 + ["int64"] * 2 + ["float32", "int32", "uint8", "int8", "bool", "complex128", "complex64"]

# In a form, a is a variable, and b one that tends to fit it. The other fields are drawn by `_Drawer`.
# A form that is listed twice is drawn twice as often.
VIEWS = """
{a}[{key}]
{a}[{key}]
{a}[{key}]
{a}[{key}][{position}]
{a}.T
{a}.T[{position}]
{a}.reshape(-1)
{a}.ravel()
{a}.reshape({shape})
{a}.real
np.flip({a}, {axis})
np.flip({a})
np.swapaxes({a}, 0, -1)
np.squeeze({a}[None])
np.moveaxis({a}, 0, -1)
np.expand_dims({a}, {axis})
np.broadcast_to({a}, (2,) + {a}.shape)
{a}.diagonal({shift})
np.asarray({a})
np.atleast_2d({a})
{a}.view()
np.ascontiguousarray({a})
np.rot90({a})
np.ravel({a}, 'F')
{a}.reshape({shape}, order='F')
np.array_split({a}, 2, {axis})[1]
{a}.astype({a}.dtype, copy=False)
{a}[{element}]
{a}[::-1][::-1][None][0][...][::-1][:][..., ::-1][None][0][{position}]
({a} + 1j).imag
np.asfortranarray({a})
"""
EXACT = """
{a} {operator} {b}
{a} {operator} {b}
{a} {operator} {number}
{number} {operator} {a}
{a} == {b}
{a}.real {comparison} {b}.real
{a} != {number}
{a}.real {comparison} {shift}
-{a}
+{a}
~{a}
abs({a}.real)
{a}[...] ** 2
{a} ** {count}
{a}.copy()
{a}.flatten()
np.array({a})
np.copy({a})
{a}.astype(np.{dtype})
np.where({mask}, {a}, {b})
np.where({mask}, {count}, {a})
np.maximum({a}.real, {b}.real)
np.minimum({a}.real, {count})
np.clip({a}.real, {shift}, 3)
np.sign({a}.real)
{a}.sum({axes})
{a}.real.max({axes})
{a}.real.min(axis={axis}, keepdims=True)
{a}.any({axes})
{a}.cumsum({axis})
{a}.real.argmax({axis})
np.argmin({a}.real)
np.count_nonzero({a})
np.roll({a}, {shift}, {axis})
np.roll({a}, {shift})
np.diff({a}, axis={axis})
np.sort({a}.real, {axis})
np.argsort({a}.real, {axis}, kind='stable')
{a}[{fancy}]
np.concatenate([{a}, {b}], {axis})
np.stack([{a}, {b}], {axis})
np.hstack(({a}, {b}))
np.append({a}, {number})
np.zeros_like({a})
np.ones_like({a}, np.{dtype})
np.full_like({a}, {count})
np.floor({a}.real)
np.conj({a})
np.triu({a}, {shift})
np.tile({a}, 2)
np.repeat({a}, 2, {axis})
np.take({a}, {positions}, {axis})
np.trace({a})
np.array([{a}[{element}], {number}])
np.pad({a}, 1, 'wrap')
np.square({a})
np.logical_xor({a}, {b})
{a}.flat[{position}]
np.zeros({a}.shape, np.{dtype})
np.arange({shift}, {a}.size) % 5
np.full({a}.shape, {number})
np.delete({a}, 0, {axis}).copy()
np.add.reduce({a}, {axis})
np.maximum.accumulate({a}.real, {axis})
np.isin({a}.real, [0, 1])
np.{dtype}({a}[{element}].real)
{a}[{mask}].sum()
({a}[{mask}] {operator} {number}).sum(0)
np.round({a}.real).copy()
np.ptp({a}.real, {axes})
divmod({a}, 2)[1]
"""
COUNTED = """
{a}[{mask}]
{a}[{mask}]
np.nonzero({mask})[-1].copy()
np.unique({a}.real)
np.argwhere({mask})
np.flatnonzero({a})
{a}[{a}[:].real.argmax(0).ravel()[0]]
{a}[: np.argmax({a}.real) % 4 + 1]
np.extract({mask}, {a})
"""
ROUNDED = """
{a} / {b}
{number} / {a}
np.exp({a} / 64)
np.sqrt(abs({a}))
{a}.mean({axes})
{a}.std({axes})
np.var({a}, ddof=1)
np.linalg.norm({a})
{a} @ {b}.T
np.dot({a}, {b})
np.vdot({a}, {b})
np.hypot({a}, {b})
np.arctan2({a}, {number})
{a} ** 0.5
{a} ** -1.0
np.median({a}.real, {axes})
np.fft.fft({a})
np.tanh({a}.real)
{a}[{mask}].mean()
abs({a})
np.outer({a}.ravel()[:9], {b}.ravel()[:9])
np.einsum('...i,...i', {a}, {b})
np.average({a}, {axes})
np.angle({a})
"""
WRITES = """
{a}[{key}] = {number}
{a}[{element}] = {number}
{a}[{element}] = {b}.real.ravel()[0]
{a}[...] = {b}
{a}[..., :2] = {a}[{element}].real, {count}
{a}[..., -2:] {operator}= [1, {count}]
{a} {operator}= {b}
{a} {operator}= {number}
{a}[{key}] {operator}= {number}
{a}[{same}] = {b}[{same}]
{a}[{same}] {operator}= {b}[{same}]
{a}[1:] = {a}[:-1]
{a}[:-1] {operator}= {a}[1:]
{a}[::-1] = {a}
{a}[...] = {a}.T
{a}[{position}] = {a}[{position}]
{a}[{mask}] = {number}
{a}[{mask}] {operator}= {number}
{a}[{mask}] = {b}[{mask}]
{a}[{mask}] = -{a}[{mask}] * 2
{a}[{fancy}] = {number}
{a}[{fancy}] += 1
{a}[[0, -1]] = {a}[[-1, 0]]
{a}.fill({number})
{a}.flat[{position}] = 2
{a}.flat[::3] = {number}
{a}.flat[1:] = [1, 0]
np.add({a}, {b}, out={alike})
np.multiply({a}, {number}, {a})
np.negative({a}, out={alike}, where={mask})
np.copyto({a}, {b})
np.fill_diagonal({a}, {number})
np.add.at({a}, [0, 0, -1], 1)
np.putmask({a}, {mask}, {number})
{a}.real[{key}] = 1
{a}.real.sort({axis})
np.clip({a}.real, 0, 3, out={a}.real)
np.put({a}, [0, -1], [1, 2])
{a} **= 2
{a}[{element}], {a}[{element}] = {a}[{element}], {a}[{element}]
np.cumsum({alike}, {axis}, {a}.dtype, {a})
{a}.T[{position}] -= 1
"""
RESHAPES = """
{a}.shape = {shape}
{a}.shape = -1
"""


class Program(NamedTuple):
    """The arrays that some statements start from, the statements, and all the variables once NumPy has run them."""

    arrays: dict
    statements: list
    expected: dict


class _Drawer:
    """Fills in the fields of one form. Those that must agree within it are drawn once."""

    def __init__(self, rng, variables):
        self.rng = rng
        names = [name for name in variables if name.startswith("v")]
        first = rng.choice(names + names[-3:])
        self.extents = variables[first].shape
        fitting = [name for name in names if variables[name].shape in (self.extents, self.extents[1:], ())]
        self.fixed = {"a": first, "b": rng.choice(fitting), "same": self.key()}
        alike = [name for name in names if variables[name].shape == self.extents]
        # NumPy ignores some writes to a scalar, and lets a few functions write to what is read-only.
        self.can_write = bool(self.extents) and variables[first].flags.writeable
        self.fixed["alike"] = rng.choice(alike)
        self.fixed["mask"] = f"({rng.choice(alike)}.real {self.comparison()} {rng.randint(0, 2)})"

    def __getitem__(self, field):
        return self.fixed[field] if field in self.fixed else getattr(self, field)()

    def _within(self, extent):
        return self.rng.randint(-extent, max(extent - 1, 0))

    def _slice(self, extent):
        start, stop = (self.rng.choice(["", "", 1, -1, self._within(extent + 2)]) for _ in range(2))
        return f"{start}:{stop}:{self.rng.choice(['', '', '', -1, 2, -3])}"

    def key(self):
        items = []
        for extent in self.extents[: self.rng.randint(1, 3)]:
            position = self._within(extent)
            items.append(self.rng.choice([position, f"np.int64({position})", *[self._slice(extent)] * 4]))
        if not items or self.rng.random() < 0.2:
            items.insert(self.rng.randint(0, len(items)), self.rng.choice(["None", "..."]))
        return ", ".join(map(str, items))

    def element(self):
        return ", ".join(str(self._within(extent)) for extent in self.extents) or "()"

    def position(self):
        return self.rng.choice([0, 1, -1, -2])

    def positions(self):
        return self.rng.choice(["[1, 0]", "[-1]", "np.array([[0], [-1]])", "np.arange(2)"])

    def fancy(self):
        return self.rng.choice(["{0}", ":, {0}", "{0}, -1", "{0}, {0}", "..., {0}", "{0}, 1:"]).format(self.positions())

    def axis(self):
        return self._within(len(self.extents)) if self.extents else None

    def axes(self):
        return self.rng.choice([None, self.axis(), self.axis(), (0, -1), ()])

    def shape(self):
        return self.rng.choice([self.extents[::-1], (-1, 1), (1, *self.extents), (*self.extents[-1:], -1)])

    def shift(self):
        return self.rng.randint(-2, 2)

    def count(self):
        return self.rng.choice([0, 1, 3, 1.0, 2.0])

    def number(self):
        python = ["2", "3", "(-1)", "0", "0.5", "(-2.0)", "True", "1j", "300"]
        return self.rng.choice([*python, *python, "np.float32(2)", "np.int8(3)", "np.float64(0.5)", "np.uint8(1)"])

    def operator(self):
        return self.rng.choice(["+", "-", "*"] * 3 + ["//", "%", "&", "|", "^", ">>"])

    def comparison(self):
        return self.rng.choice(["<", "<=", ">", ">=", "==", "!="])

    def dtype(self):
        return self.rng.choice(DTYPES)


def _is_exact(x):
    is_held = x.dtype.kind in "biu" or x.dtype.itemsize >= 4
    return is_held and bool(np.all(abs(x * 1.0) <= 500) and np.all(x * 4.0 == np.round(x * 4.0)))


def _by_numpy(arrays, statements):
    variables = {name: array.copy() for name, array in arrays.items()}
    for statement in statements:
        exec(statement, {"np": np}, variables)
    return variables


def _is_kept(statement, variables):
    """Run a statement. A cast that warns, or that wraps a negative float, differs between processors."""
    try:
        with warnings.catch_warnings(action="error"):
            exec(statement, {"np": np}, variables)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Warning):
        return False
    if not all(isinstance(x, np.ndarray | np.generic) and x.size < 2**16 for x in variables.values()):
        return False
    return all(_is_exact(x) for name, x in variables.items() if name.startswith("v"))


def draw(seed, shapes, length, is_traceable=False):
    """Return a program with so many statements, on arrays that have some of these shapes."""
    rng = random.Random(seed)
    values = np.random.default_rng(seed)
    arrays = {}
    for at, shape in enumerate([shapes[0], shapes[0], *rng.sample(shapes, 2)]):
        dtype = np.dtype(rng.choice(DTYPES))
        parts = values.integers(0 if dtype.kind in "bu" else -3, 4, (2, *shape))
        arrays[f"v{at}"] = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
    groups = [VIEWS] * 6 + [EXACT] * 6 + [WRITES] * 8 + [ROUNDED] * 2 + ([] if is_traceable else [COUNTED, RESHAPES])
    statements = []
    variables = _by_numpy(arrays, statements)
    while len(statements) < length:
        group = rng.choice(groups)
        drawer = _Drawer(rng, variables)
        if group in (WRITES, RESHAPES) and not drawer.can_write:
            continue
        statement = rng.choice(group.strip().splitlines()).format_map(drawer)
        if group not in (WRITES, RESHAPES):
            statement = f"{'r' if group is ROUNDED else 'v'}{len(variables)} = {statement}"
        if _is_kept(statement, variables):
            statements.append(statement)
        else:
            with warnings.catch_warnings(action="ignore"):
                variables = _by_numpy(arrays, statements)
    return Program(arrays, statements, variables)


def _function(statements, parameters, results):
    lines = [f"def function({', '.join(parameters)}):", *statements, f"return [{', '.join(results)}]"]
    namespace = {"np": xp}
    exec("\n    ".join(lines), namespace)
    return namespace["function"]


def _tensors(program):
    return {name: xp.array(array) for name, array in program.arrays.items()}


def run_eagerly(program, seed):
    """Return the variables, having done between the statements what must change nothing.

    Each rank reads and borrows other tensors, so that a fingerprint which depended on that would differ.
    """
    rng = random.Random(seed + nk.rank())
    variables = _tensors(program)
    borrowed = []
    for statement in program.statements:
        exec(statement, {"np": xp}, variables)
        x = rng.choice(list(variables.values()))
        if isinstance(x, nk.Tensor) and x._base.spec.is_broadcast and rng.random() < 0.3:
            array = rng.choice([x.local, x.numpy, lambda x=x: np.from_dlpack(x)])()
            borrowed.append((statement, array, array.copy()))
    for statement, array, before in borrowed:
        np.testing.assert_array_equal(array, before, f"what was borrowed after {statement} has changed")
    return variables


def run_traced(program):
    """Return the variables, having run all the statements as one jit function."""
    function = nk.jit(_function(program.statements, program.arrays, program.expected))
    return dict(zip(program.expected, function(*_tensors(program).values()), strict=True))


def run_mixed(program, seed):
    """Return the variables, having made some of the writes in jit functions of their own."""
    rng = random.Random(seed)
    variables = _tensors(program)
    for statement in program.statements:
        names = sorted(set(re.findall(r"\bv\d+", statement)))
        are_arrays = all(isinstance(variables.get(name), nk.Tensor) and variables[name].ndim for name in names)
        if are_arrays and statement.startswith(("v", "np.")) and ".shape =" not in statement and rng.random() < 0.5:
            nk.jit(_function([statement], names, []))(*map(variables.get, names))
        else:
            exec(statement, {"np": xp}, variables)
    return variables


def check(program, variables):
    """Compare the variables with NumPy's. A collective reads each, and so compares the ranks' fingerprints."""
    listing = "\n".join([f"# {name}: {x.shape} {x.dtype}" for name, x in program.arrays.items()] + program.statements)
    for name, expected in program.expected.items():
        x = variables[name]
        message = f"{name} differs, after\n{listing}"
        assert (x.shape, x.dtype) == (expected.shape, expected.dtype), f"{x.shape} {x.dtype}: {message}"
        if isinstance(x, nk.Tensor):
            x = (x.reshape(-1).to(sbp=nk.S(0)) if nk.world_size() > 1 else x).numpy().reshape(x.shape)
        if name.startswith("v"):
            np.testing.assert_array_equal(x, expected, message)
        else:
            tolerance = 100 * np.finfo(x.dtype).eps if x.dtype.kind in "fc" else 0
            scale = np.max(abs(expected[np.isfinite(expected)] * 1.0), initial=1)
            np.testing.assert_allclose(x, expected, tolerance, tolerance * scale, err_msg=message)
