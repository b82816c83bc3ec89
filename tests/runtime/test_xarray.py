"""xarray on split tensors, beside xarray on NumPy's arrays."""

import numpy as np
import pytest

import nkern as nk

xr = pytest.importorskip("xarray")
pytestmark = pytest.mark.ranks(3)

CALLS = {
    "arithmetic": lambda d, w: (2 * d - w) ** 2 / abs(w) + d.T,
    "ufuncs": lambda d, w: np.maximum(np.sin(d), w),
    "alignment": lambda d, w: d + d.isel(t=slice(1, 5)),
    "anomaly": lambda d, w: (d - d.mean("t")) / d.std("t", ddof=1),
    "sums": lambda d, w: d.sum(["t", "x"]) + d.sum("t", min_count=7) + d.prod("t") + d.count("t"),
    "with NaN": lambda d, w: d.mean("t", skipna=False) + d.var("t", skipna=False),
    "extremes": lambda d, w: d.max("t") - d.min() + d.argmax("t"),
    "order": lambda d, w: d.median("t") + d.quantile([0.3, 0.5], "t"),
    "tests": lambda d, w: (d > 0).any("t") & ~(d > 1).all("t"),
    "weighted": lambda d, w: d.weighted(w).mean("y"),
    "groups": lambda d, w: d.groupby(d.t % 2).mean(),
    "masks": lambda d, w: d.where(d > 0).fillna(w),
    "correlation": lambda d, w: xr.corr(d, d * d, "t"),
    "rolling": lambda d, w: d.rolling(t=3, center=True, min_periods=1).mean(),
    "derivative": lambda d, w: d.differentiate("t"),
    "label": lambda d, w: d.isel(x=1).idxmax("t"),
    "dataset": lambda d, w: (xr.Dataset({"a": d, "b": w}) * 2).var("y").a,
}


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_gathered(name, rng, monkeypatch):
    data, weights = rng.normal(size=(7, 5, 3)), rng.random(5)
    data[1, 2, 0] = np.nan

    def result(convert):
        d = xr.DataArray(convert(data), dims=("t", "y", "x"), coords={"t": np.arange(7)})
        return CALLS[name](d, xr.DataArray(convert(weights), dims="y"))

    expected = result(np.asarray)
    with monkeypatch.context() as patch:
        patch.setattr(nk.Tensor, "numpy", lambda x: pytest.fail("a tensor was gathered"))
        found = result(lambda x: nk.asarray(x, sbp=nk.S(0)))
    assert isinstance(found.data, nk.Tensor) and found.dims == expected.dims
    np.testing.assert_allclose(found.data.numpy(), expected.data, rtol=1e-12)
