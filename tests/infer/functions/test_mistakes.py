"""Bad input to the array functions raises an error of ours on every rank, which is also the one that NumPy raises."""

import contextlib
import inspect
import zlib

import numpy as np
import pytest
from drawn import ARGUMENTS, BINARY, UNARY, converted, draw, function

import nkern as nk
from nkern import S

pytestmark = [pytest.mark.ranks(3, 1, 1, 2, 1), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

MISTAKES = [
    (lambda x: float(x[0, 0] * 1j), TypeError, "imaginary part"),
    (lambda x: int(x[0, 0] / 0), ValueError, "nan cannot"),
    (lambda x: int(x[0, 1] / 0), OverflowError, "inf cannot"),
    (lambda x: x[nk.float32], IndexError, "not an index"),
    (lambda x: x.sum(out=x), ValueError, "out has"),
    (lambda x: x.cumsum(out=x), ValueError, "out has"),
    (lambda x: nk.concat(x[0, 0]), TypeError, "sequence of tensors"),
    (lambda x: nk.pad(x, 2**40, "wrap"), ValueError, "too large"),
    (lambda x: nk.hstack([]), ValueError, "nothing to join"),
    (lambda x: nk.sum([x, x[0]]), ValueError, "different shapes"),
    (lambda x: nk.split(x, 3), ValueError, "array_split"),
    (lambda x: nk.array_split(x, 0), ValueError, "0 sections"),
    (lambda x: nk.clip(x, 1, a_min=2), ValueError, "twice"),
    (lambda x: nk.sort(x, kind="bubble"), ValueError, "quicksort"),
    (lambda x: nk.top_k(x, k=4), ValueError, "3 elements"),
    (lambda x: nk.max(x * 1j), TypeError, "no order"),
    (lambda x: nk.percentile(x, 101), ValueError, "between 0 and 1"),
    (lambda x: nk.nanargmax(x * np.nan), ValueError, "nothing but NaN"),
    (lambda x: nk.bincount(x[:, 0].astype(int) - 1), ValueError, "not -1"),
    (lambda x: nk.segment_sum(x, [0, 1, 2, 3], 3), IndexError, "out of range"),
    (lambda x: nk.repeat(x, [1, -2, 0, 0], 0), ValueError, "-2 times"),
    (lambda x: nk.unravel_index(nk.asarray([12], sbp=S(0)), x.shape)[0], IndexError, "out of range"),
    (lambda x: nk.average(x, weights=x[0]), TypeError, "do not fit"),
    (lambda x: nk.average(x, 0, x * 0), ValueError, "sum to zero"),
    (lambda x: nk.cov(x[None]), ValueError, "vectors or matrices"),
    (lambda x: nk.histogram(x, [2, 1]), ValueError, "increase"),
    (lambda x: nk.histogram(x / 0), ValueError, "not finite"),
    (lambda x: nk.histogram(x, "auto"), TypeError, "their edges"),
    (nk.jit(nk.histogram), TypeError, "range="),
    (lambda x: nk.interp(x, [0, 1], [0]), ValueError, "coordinates"),
    (lambda x: nk.einsum("ij,ij", x, x.T), ValueError, "extents"),
    (lambda x: nk.arange(2**64, 2**64 + 2), OverflowError, "does not fit"),
    (lambda x: nk.fft.fftfreq(4, None), TypeError, "must be a number"),
    (lambda x: nk.fft.rfft(x * 1j), TypeError, "real transform"),
    (lambda x: nk.linalg.inv(x), np.linalg.LinAlgError, "square"),
    (lambda x: nk.linalg.inv(x[:, :1, None]), np.linalg.LinAlgError, "singular"),
    (lambda x: nk.linalg.cholesky(x[:, :1, None]), np.linalg.LinAlgError, "positive definite"),
    (lambda x: nk.linalg.pinv(x, 0.1, rtol=0.1), ValueError, "only one"),
    (lambda x: nk.special.gammaln(x * 1j), TypeError, "not supported"),
    (lambda x: nk.special.gammaln(x, x), ValueError, "1 operands"),
    (nk.jit(lambda x: nk.special.gammaln(x)), TypeError, "outside jit"),
]


@pytest.mark.parametrize("mistake, builtin, text", MISTAKES, ids=[text for *_, text in MISTAKES])
def test_mistakes(mistake, builtin, text):
    x = nk.asarray(np.arange(12.0).reshape(4, 3), sbp=S(0))
    with pytest.raises(nk.Error) as caught:
        mistake(x).numpy()
    assert isinstance(caught.value, builtin)
    assert text in str(caught.value)
    assert float(x.sum()) == 66


@pytest.mark.parametrize(
    "name",
    [name for name in ARGUMENTS if name not in f"{UNARY} {BINARY} assigned svd qr".split() and "operator" not in name],
)
def test_any_argument_gives_a_result_or_one_of_our_errors(name):
    junk = [None, "a", 1.5, -7, 2**70, 1j, np.nan, [], [[1], [1, 2]], ("a", 1), {}, object(), slice(1), nk.float32]
    arguments, keywords = converted(draw(name, np.random.default_rng(zlib.crc32(name.encode()))), nk.asarray)
    call = function(nk, name)
    later = list(inspect.signature(call).parameters.values())[len(arguments) :]
    for slot in [*range(len(arguments)), *(x.name for x in later)]:
        for value in junk:
            given = list(arguments), dict(keywords)
            given[isinstance(slot, str)][slot] = value
            with contextlib.suppress(nk.Error):
                call(*given[0], **given[1])
                nk.zeros(1, sbp=S(0)).numpy()
