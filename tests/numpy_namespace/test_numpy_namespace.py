"""What `nkern.numpy` holds, its types and scalars, its fallback to NumPy, and its errors."""

import collections
import importlib
import inspect
import math
import pickle
import re
import warnings

import numpy
import numpy_calls
import pytest
from launch import ROOT, script
from layouts import assert_matches

import nkern as nk
import nkern.numpy as np
from nkern import comm
from nkern.numpy import _declaring
from nkern.runtime import dispatch

# NumPy's order differs between processes, which must all collect the same tests.
NAMES = sorted(numpy.__all__)
FUNCTIONS = [x for x in NAMES if callable(getattr(numpy, x)) and not isinstance(getattr(numpy, x), type)]
OF_JAX = (ROOT / "tests/data/jax_numpy_functions.txt").read_text().split()
# NumPy's own serve, since these take no array: they gather nothing, and give constants under `jit`.
TAKE_NO_ARRAY = [
    "bartlett",
    "blackman",
    "hamming",
    "hanning",
    "kaiser",
    "broadcast_shapes",
    "diag_indices",
    "tril_indices",
    "triu_indices",
    "promote_types",
    "frombuffer",
    "fromfile",
    "fromiter",
    "fromstring",
    "frompyfunc",
    "get_printoptions",
    "set_printoptions",
    "printoptions",
]
GIVE_TEXT = ["array_repr", "array_str"]


def is_native(function):
    return getattr(function, "__module__", "").startswith("nkern") and not getattr(function, "is_fallback", False)


def test_it_computes_what_jax_does():
    assert len(OF_JAX) == 343
    shared = [name for name in OF_JAX if hasattr(numpy, name)]
    assert {name for name in shared if not is_native(getattr(np, name))} == {*TAKE_NO_ARRAY, *GIVE_TEXT}
    others = [getattr(space, name) for space in (np.linalg, np.fft) for name in space.__all__]
    assert [x for x in others if not is_native(x)] == [numpy.linalg.LinAlgError]
    count = sum(is_native(getattr(np, name)) for name in FUNCTIONS)
    assert f"{count} of NumPy's" in (ROOT / "docs/numpy.md").read_text() or numpy_calls.VERSION != (2, 4)


def test_every_function_is_among_the_calls_that_are_tested():
    called = set(re.findall(r"np\.(?:linalg\.|fft\.)?(\w+)", "".join(numpy_calls.TABLES.values())))
    spaces = [(np, FUNCTIONS), (np.linalg, np.linalg.__all__), (np.fft, np.fft.__all__)]
    functions = [getattr(space, name) for space, names in spaces for name in names]
    written = {x.__name__ for x in functions if inspect.isfunction(x) and is_native(x)}
    # Other tests have these.
    elsewhere = {"load", "save", "savetxt", "savez", "savez_compressed", "seterr"}
    assert written - called <= elsewhere


def test_it_has_every_public_name_of_numpy_and_its_arrays():
    with warnings.catch_warnings(action="ignore"):
        assert not [name for name in numpy.__all__ if name not in ("f2py", "core") and not hasattr(np, name)]
    lacking = {name for name in dir(numpy.ndarray) if name[0] != "_" and not hasattr(nk.Tensor, name)}
    # Older releases of NumPy list these, which raise or are deprecated.
    assert lacking <= {"itemset", "newbyteorder", "ptp", "tostring"}
    with pytest.raises(AttributeError, match="float64"):
        np.float_  # noqa: B018


def test_parameters_have_numpys_names_and_order():
    # These take more, or leave some to `nk`'s function.
    for name in sorted(set(FUNCTIONS) - {"arange", "einsum", "empty_like", "load"}):
        ours, theirs = getattr(np, name), getattr(numpy, name)
        if inspect.isfunction(ours) and is_native(ours) and numpy_calls.VERSION >= (2, 4):
            names = [list(inspect.signature(f).parameters) for f in (ours, theirs)]
            if numpy_calls.VERSION < (2, 5) and name in ("sort", "argsort"):
                names[1].append("descending")
            assert names[0] == names[1], name


def test_an_option_of_another_release_of_numpy_is_left_to_it(monkeypatch):
    def theirs(a, *, start=0):
        return a + start

    def ours(a):
        return a

    monkeypatch.setattr(_declaring, "_counterpart", lambda function: ("numpy.shifted", theirs))
    shifted = _declaring.native(ours)
    assert_matches(shifted(nk.arange(3, sbp=nk.S(0)), start=2), numpy.arange(2, 5))
    with pytest.raises(TypeError, match="strat"):
        nk.jit(lambda x: shifted(x, strat=2))(nk.arange(3))


@pytest.mark.parametrize("sbp", [nk.B, nk.S(0)])
def test_a_descending_sort_is_stable_and_keeps_nans_last(sbp):
    x = nk.asarray([1, np.nan, 3, 1, 2], sbp=sbp)
    assert np.argsort(x, descending=True).tolist() == x.argsort(descending=True).tolist() == [2, 4, 0, 3, 1]
    x.sort(descending=True)
    assert_matches(x, numpy.array([3, 2, 1, 1, numpy.nan]))
    assert np.sort(nk.asarray([0, -128, 127], nk.int8, sbp=sbp), descending=True).tolist() == [127, 0, -128]


def test_importing_it_loads_no_runtime():
    source = "import sys, nkern.numpy; print({'nkern.runtime.tensor', 'mpi4py', 'numba'} & sys.modules.keys())"
    assert script(source).stdout == "set()\n"


@pytest.mark.parametrize("name", [x for x in FUNCTIONS if isinstance(getattr(np, x), np.ufunc)])
def test_each_ufunc_gives_numpys_dtypes_and_values(name, setting):
    setting("NKERN_TARGET", "numpy")
    ours, theirs = getattr(np, name), getattr(numpy, name)
    for dtype in (bool, "uint8", "int32", "float32", "complex128"):
        arrays = [numpy.array([[1, 2], [3, 1]], dtype)] * theirs.nin
        try:
            with numpy.errstate(all="ignore"):
                expected = theirs(*arrays)
        except TypeError:
            continue
        with warnings.catch_warnings(action="ignore"):
            found = ours(*(nk.asarray(x, sbp=nk.S(0)) for x in arrays))
        for each, wanted in zip(*([x] if theirs.nout == 1 else x for x in (found, expected)), strict=True):
            assert_matches(each, wanted, note=str(dtype))


def test_scalar_types_make_and_know_tensors():
    x = np.arange(3, dtype=np.float32)
    assert x.dtype == np.float32 == x.dtype.type and np.dtype(np.float32) is numpy.dtype("f4") and np.float32 != np.int8
    assert type(np.float32(1.5)) is numpy.float32 and np.float64(x).dtype == float and np.int8("7") == 7
    assert isinstance(x, np.ndarray) and isinstance(numpy.ones(1), np.ndarray) and not isinstance(x[0], np.ndarray)
    assert isinstance(x[0], np.floating) and isinstance(x.argmax(), np.integer) and not isinstance(x, np.floating)
    assert isinstance(numpy.float32(1), np.float32) and not isinstance(x[0], np.float64) and np.isscalar(x.sum())
    assert np.finfo(np.float32).eps == 2.0**-23 and np.iinfo(np.int8).max == 127 and {np.int8: 1}[numpy.int8] == 1
    assert numpy.zeros(1, np.int16).dtype == "i2" and issubclass(np.int8, np.integer) and np.double is np.float64
    assert np.ndarray[int, np.dtype[np.float64]] and np.typing.NDArray[np.float64] and np.ndarray.sum(x) == 3
    assert pickle.loads(pickle.dumps([np.sin, np.sum, np.float32])) == [np.sin, np.sum, np.float32]
    assert isinstance(numpy.sin, np.ufunc) and np.add.identity == 0 and np.abs is np.absolute
    with pytest.raises(nk.UnsupportedError, match="subclassed"):
        type("Mine", (np.ndarray,), {})


def test_scalars_serve_as_pythons_numbers():
    counts = np.array([2, 0, 2])
    n = counts.sum()
    assert (
        list(range(n))[counts[0]] == 2 and math.factorial(n) == 24 and math.trunc(n / 3) == 1 and "ab"[counts[1]] == "a"
    )
    assert f"{n:03d} {n / 8:.2f} {n}" == "004 0.50 4" and (n / 2).is_integer() and np.zeros(n).shape == (4,)
    assert collections.Counter(counts) == {2: 2, 0: 1} and {4: "four"}[n] == "four" and counts.item(2) == 2
    assert str(counts) == "[2 0 2]" and np.array([x / 2 for x in np.arange(100)]).tolist() == [
        x / 2 for x in range(100)
    ]
    with pytest.raises(TypeError, match="unhashable"):
        hash(counts)


def test_what_is_computed_from_numbers_alone_can_shape_a_plan():
    def f(x, width):
        count = int(np.ceil(np.sqrt(np.prod(x.shape))))
        return np.zeros(count) + np.exp(-width) + np.array([width, 1.0]).sum() + np.float32(width) + np.hanning(count)

    for width in (1.0, 2.5, 3.0):
        assert_matches(nk.jit(f)(np.ones((2, 4)), width), f(np.ones((2, 4)), width).numpy())
    assert type(np.sqrt(2)) is numpy.float64 and type(np.mean([1, 2])) is numpy.float64


def test_what_tensors_cannot_hold_stays_numpys():
    names = np.array(["b", "a"])
    assert type(names) is numpy.ndarray and np.sort(names).tolist() == ["a", "b"] and names[np.argsort(names)][0] == "a"
    assert np.where(np.arange(2) > 0, "yes", "no").tolist() == ["no", "yes"] and np.zeros(2, object).dtype == object
    assert np.zeros(2, [("x", np.float32)])["x"].dtype == "f4" and np.max(np.array([1j, 2 + 0j])) == 2
    x = np.arange(3)
    assert x.astype(str).tolist() == ["0", "1", "2"] and np.array([x, x[1:]], dtype=object).shape == (2,)
    np.testing.assert_equal({"x": np.sort(x, kind="quick")}, {"x": [0, 1, 2]})
    assert np.arange("2020-01", "2020-03", dtype="datetime64[M]").size == 2


@pytest.mark.ranks(3)
def test_the_fallback_takes_and_gives_tensors_and_keeps_writes(rng):
    a = rng.normal(size=(5, 3))
    x = nk.asarray(a, sbp=nk.S(0))
    assert_matches(np.pad(x, 2, "linear_ramp"), numpy.pad(a, 2, "linear_ramp"))
    assert_matches(np.emath.sqrt(x), numpy.emath.sqrt(a))
    assert_matches(importlib.import_module("nkern.numpy.polynomial.legendre").leggauss(2)[1], numpy.ones(2))
    np.testing.assert_allclose(np.subtract.reduce(x), numpy.subtract.reduce(a))
    out = nk.zeros(3, sbp=nk.S(0))
    assert np.quantile(x, 0.3, 0, out, method="hazen") is out
    assert_matches(out, numpy.quantile(a, 0.3, 0, method="hazen"))
    np.negative.at(x[1:], [0, 0, 0])
    numpy.negative.at(a[1:], [0, 0, 0])
    assert_matches(x, a)
    total = numpy.ones((5, 3))
    total += x
    assert_matches(total, a + 1)
    with pytest.raises(nk.ArgumentError, match="read-only"):
        x.view(np.int64)[0] = 1
    with pytest.raises(nk.UnsupportedError, match=r"(?s)numpy\.pad: it cannot be traced.*namespace\.py.*nk\.op"):
        nk.jit(lambda x: np.pad(x, 1, "linear_ramp"))(x)


@pytest.mark.ranks(3)
def test_a_large_gather_for_numpy_warns(several):
    x = np.zeros(2**21)
    assert x.sbp == (nk.S(0),)
    with pytest.warns(nk.GatherWarning, match="numpy.pad"):
        np.pad(x, 1, "linear_ramp")


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "call",
    """
    np.gradient(x) | np.convolve(x, np.ones(40), "same") | np.unwrap(x) | np.trapezoid(x) | np.delete(x, 5) | np.cbrt(x)
    np.histogram(x, 8) | np.polyval([1, 2, 3], x) | np.putmask(x, x > 0, 1) | np.sum(x, where=x > 0)
    np.digitize(x, [0, 1]) | np.place(x, x > 0, [1, 2])
    np.lib.stride_tricks.sliding_window_view(x, 5).max(1) | np.vectorize(np.sin)(x) | np.add(x, 1, out=x) | np.r_[0, x]
    """.strip().replace("\n", " |").split(" | "),
)  # fmt: skip
def test_a_split_operand_is_not_gathered(call, several, setting):
    setting("NKERN_TARGET", "numpy")
    x = nk.linspace(-9, 9, 6001, sbp=nk.S(0))
    with comm.record() as calls:
        eval(call.strip(), {"np": np, "x": x})
    assert sum(each.nbytes for each in calls) < x.nbytes / 10


@pytest.mark.ranks(3)
def test_small_calls_plan_nothing_and_ranks_agree_on_them(setting):
    setting("NKERN_TARGET", "")
    x = np.linspace(0, 1, 40)
    total = 0.0
    for k in range(3, 20):
        y = np.convolve(x[:k], np.ones(2)) + np.arange(k + 1) + np.cbrt(np.zeros(k + 1))
        total += np.interp(0.5, x[: k + 1], y) + np.searchsorted(x, y).max() + np.array([y[0], y[1]]).sum()
    assert not dispatch.eager_cache.programs
    assert float((nk.ones(3, sbp=nk.S(0)) * total).sum()) == pytest.approx(3 * float(total))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.convolve(x, x[:20], "same"),
        lambda x: np.correlate(x[:3], x, "full"),
        lambda x: np.gradient(x, np.cumsum(abs(x) + 1), edge_order=2),
        lambda x: (
            np.cbrt(x) + np.sinc(x) + np.i0(x) + np.exp2(x) + np.logaddexp2(x, 1) + np.ldexp(x, 2) + np.modf(x)[0]
        ),
        lambda x: np.maximum.accumulate(x) + np.polyval(x[:3], x) + np.unwrap(3 * x),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3).prod(1),
    ],
)
def test_gradients_match_finite_differences(function, rng, setting):
    setting("NKERN_TARGET", "numpy")
    a, direction = rng.normal(size=(2, 25))

    def loss(x):
        return np.sum(np.sin(function(x)))

    slope = (loss(np.array(a + 1e-6 * direction)) - loss(np.array(a - 1e-6 * direction))) / 2e-6
    assert float(nk.grad(loss)(np.array(a)) @ direction) == pytest.approx(float(slope), rel=1e-5)


def test_vectorize_calls_what_it_cannot_trace_on_each_element():
    x = nk.asarray([-1.0, 2.0, 3.0], sbp=nk.S(0))
    assert np.vectorize(lambda v: math.sqrt(v) if v > 0 else 0.0)(x).tolist() == [0, math.sqrt(2), math.sqrt(3)]
    draws = numpy.random.default_rng(0)
    assert len(set(np.vectorize(lambda v: v * 0 + draws.random())(x).tolist())) == 3
    assert np.vectorize(otypes=[int])(len)(["ab", "c"]).tolist() == [2, 1]


def test_assigning_complex_numbers_to_real_ones_warns():
    for sbp in (nk.B, nk.S(0)):
        x = nk.zeros(3, sbp=sbp)
        with pytest.warns(numpy.exceptions.ComplexWarning):
            x[1:] = np.fft.ifft(np.array([2.0, 4.0]))
        assert x.tolist() == [0, 3, -1]


def test_long_windows_on_a_whole_tensor_follow_it_and_are_read_only(rng):
    a = rng.normal(size=2000)
    x = np.array(a)
    windows = np.lib.stride_tricks.sliding_window_view(x, 50)
    for _ in range(2):
        assert_matches(windows.mean(1), numpy.convolve(a, numpy.ones(50) / 50, "valid"))
        assert_matches(windows[::2, ::-1] * 2, numpy.lib.stride_tricks.sliding_window_view(a, 50)[::2, ::-1] * 2)
        x[5:] += 1
        a[5:] += 1
    with pytest.raises(ValueError, match="read-only"):
        windows += 1


def test_writes_can_be_forbidden():
    for x in (np.zeros(3), np.zeros(3) + 1, nk.zeros(3, sbp=nk.S(0))):
        x.flags.writeable = False
        for target in (x, x[1:]):
            with pytest.raises(ValueError, match="read-only"):
                target[0] = 5
        with pytest.raises(ValueError, match="read-only"):
            x += 1
        x.setflags(write=True)
        x[0] = 5
        assert x[0] == 5


def test_bytes_and_files(tmp_path):
    x = np.arange(6.0).reshape(2, 3)
    x.tofile(tmp_path / "x")
    assert x.tobytes() == bytes(x.data) == (tmp_path / "x").read_bytes() == x.byteswap().numpy().byteswap().tobytes()
    assert np.array_equal(np.fromfile(tmp_path / "x"), x.ravel()) and np.array_equal(pickle.loads(x.dumps()), x)


@pytest.mark.ranks(2)
def test_only_a_whole_tensor_is_pickled():
    x = np.arange(3.0)
    array, scalar = pickle.loads(pickle.dumps([x, x[1]]))
    assert isinstance(array, nk.Tensor) and array.tolist() == [0, 1, 2] and scalar == 1
    if nk.world_size() > 1:
        with pytest.raises(TypeError, match="only part"):
            pickle.dumps(x.to(nk.S(0)))


def test_asking_for_floating_point_errors_warns():
    with np.errstate(divide="ignore"):
        assert np.isinf(1 / np.zeros(1))
    with pytest.warns(UserWarning, match="no floating-point errors"):
        np.errstate(all="raise")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        ("np.add(x, 0.5, out=i)", TypeError, "same_kind"),
        ("np.add(x, x[:, None], out=x)", ValueError, "shape"),
        ("np.sum(x, out=x)", ValueError, "out has"),
        ("np.max(x, where=x > 0)", ValueError, "initial"),
        ("np.add.at(x, [9], 1)", IndexError, "9"),
        ("np.digitize(x, [1, 0, 2]).numpy()", ValueError, "not in order"),
        ("np.histogram(x, [2, 1])[0].numpy()", ValueError, "ascend"),
        ("np.histogram(x / 0)[0].numpy()", ValueError, "not finite"),
        ("nk.jit(lambda i: np.bincount(i, minlength=2))(i).numpy()", IndexError, "out of range"),
        ("np.choose(i, [1, 2]).numpy()", IndexError, "out of range"),
        ("np.convolve(x, x, 'some')", ValueError, "mode"),
        ("np.gradient(x, 1, 2)", TypeError, "spacings"),
        ("np.lib.stride_tricks.as_strided(x, (9,), (8,))", ValueError, "that has 4"),
        ("np.lib.stride_tricks.as_strided(x, (3, 2), (8, 8)).fill(0)", ValueError, "read-only"),
        ("setattr(x.reshape(2, 2).T, 'shape', 4)", AttributeError, "strides"),
        ("nk.jit(lambda x: setattr(x, 'shape', (2, 2)))(x)", nk.TracingError, "x.reshape"),
        ("x[1:].resize(9)", ValueError, "view"),
        ("nk.jit(np.bincount)(i)", nk.TracingError, "Pass minlength="),
        ("nk.jit(np.unique)(x)", nk.TracingError, "depends on the data"),
    ],
)
def test_mistakes(call, error, text, setting):
    setting("NKERN_TARGET", "numpy")
    scope = {"np": np, "nk": nk, "x": nk.arange(4.0, sbp=nk.S(0)), "i": nk.arange(4, sbp=nk.S(0))}
    with pytest.raises(error, match=text) as caught:
        eval(call, scope)
    assert isinstance(caught.value, nk.Error)
