"""Runs scikit-learn and SciPy on split tensors, beside NumPy. It is a script, since SciPy reads a setting on import."""

import warnings

import numpy as np
import sklearn
from scipy import fft, special, stats
from sklearn import decomposition, discriminant_analysis, linear_model, metrics, mixture, naive_bayes, preprocessing
from sklearn.metrics import pairwise
from sklearn.model_selection import train_test_split

import nkern as nk
from nkern.infer.functions import indexing
from nkern.infer.passes import gathers

ROWS = 1003


def fitted(estimator, method="transform", target=None):
    return lambda d: getattr(sklearn.clone(estimator).fit(d["x"], d.get(target)), method)(d["x"])


def scored(names, *keys, **options):
    return lambda d: [getattr(metrics, name)(*(d[key] for key in keys), **options) for name in names.split()]


def of_columns(module, names, **options):
    return lambda d: [getattr(module, name)(d["x"], axis=0, **options) for name in names.split()]


# These must leave every row where it is, or move it to one other rank.
SPLIT = {
    **{
        f"PCA {solver}": fitted(decomposition.PCA(3, svd_solver=solver, whiten=True))
        for solver in ("full", "covariance_eigh")
    },
    "PCA randomized": fitted(
        decomposition.PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0)
    ),
    "PCA's likelihood": fitted(decomposition.PCA(3, svd_solver="full"), "score"),
    "Ridge": fitted(linear_model.Ridge(solver="svd"), "predict", "y"),
    "RidgeCV": fitted(linear_model.RidgeCV(), "predict", "y"),
    "LDA": fitted(discriminant_analysis.LinearDiscriminantAnalysis(), "predict_proba", "labels"),
    "LogisticRegression": fitted(linear_model.LogisticRegression(C=0.01, tol=1e-8), "predict_proba", "labels"),
    "GaussianNB": fitted(naive_bayes.GaussianNB(), "predict", "labels"),
    "GaussianMixture": fitted(
        mixture.GaussianMixture(2, covariance_type="diag", init_params="random", tol=0.1, random_state=0),
        "predict_proba",
    ),
    **{name: fitted(getattr(preprocessing, name)()) for name in ["StandardScaler", "MinMaxScaler", "MaxAbsScaler"]},
    "Normalizer": fitted(preprocessing.Normalizer()),
    "regression metrics": scored("r2_score mean_squared_error max_error explained_variance_score", "y", "guess"),
    "accuracy": scored("accuracy_score", "labels", "chosen"),
    "f1": scored("f1_score", "labels", "chosen", average="macro"),
    "kernels": lambda d: [f(d["x"], d["x"][:5, :]) for f in (pairwise.rbf_kernel, pairwise.cosine_similarity)],
    "softmax": of_columns(special, "logsumexp softmax log_softmax"),
    "special functions": lambda d: [
        *(f(abs(d["x"])) for f in (special.erf, special.gammaln, special.expit)),
        *(special.xlogy(d["labels"], abs(d["y"])), special.gammainc(2.5, abs(d["x"]))),
    ],
    "moments": of_columns(stats, "zscore skew kurtosis sem variation"),
    "describe": lambda d: stats.describe(d["x"])[1:],
    "tests": lambda d: [*stats.pearsonr(d["y"], d["guess"]), *stats.ttest_ind(d["x"][:400, :], d["x"][400:, :])],
    "quantile": lambda d: stats.quantile(d["y"], 0.3),
    "fft": of_columns(fft, "fft rfft"),
}
OTHERS = {
    "reg_covar": lambda d: (
        mixture.GaussianMixture(1, reg_covar=10, init_params="random", random_state=0).fit(d["x"]).covariances_
    ),
    "train_test_split": lambda d: train_test_split(d["x"], d["y"], random_state=0),
    "confusion_matrix": scored("confusion_matrix", "labels", "chosen"),
}


def data():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, ROWS)
    x = rng.normal(size=(ROWS, 6)) * np.arange(1, 7) + labels[:, None]
    y = x @ rng.normal(size=6) + rng.normal(size=ROWS)
    chosen = np.where(rng.random(ROWS) < 0.3, 1, labels)
    return {"x": x, "y": y, "guess": y + rng.normal(size=ROWS), "labels": labels, "chosen": chosen}


def assert_same(found, expected, name):
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, name)
    else:
        np.testing.assert_allclose(np.asarray(found), expected, 1e-6, 1e-8, err_msg=name)


def main():
    """A gather of as much as one number for each row fails, and so does a read of one."""
    sklearn.set_config(array_api_dispatch=True)
    gathers.LARGE, indexing.ROUTED = 8 * ROWS, ROWS // 2
    read, sizes = nk.Tensor.numpy, []
    warnings.simplefilter("error", nk.GatherWarning)
    nk.Tensor.numpy = lambda x: sizes.append(x.size) or read(x)
    arrays = data()
    tensors = {name: nk.from_local(np.split(x, [1, 700])[nk.rank()], sbp=nk.S(0)) for name, x in arrays.items()}
    for name, case in (SPLIT | OTHERS).items():
        sizes.clear()
        found = case(tensors)
        assert name in OTHERS or max(sizes, default=0) < ROWS, name
        assert_same(found, case(arrays), name)
    print("agreed")


if __name__ == "__main__":
    main()
