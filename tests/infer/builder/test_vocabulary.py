"""Every public function is an op type, and does on a job's tensors what it does on any others."""

import inspect
import re

import numpy as np
import pytest
from catalogue import CALLS, function_of, operand_names, specs_of

import nkern as nk
from nkern import S, infer

M, N = 6, 4

# The public functions that are not op types, by a part of the reason that they give.
NOT_OPS = {
    "shape depends on the data": "nonzero flatnonzero argwhere unique unique_all unique_counts unique_inverse "
    "unique_values",
    "works on shards": "from_local map_shards",
    "transforms a function": "grad value_and_grad vmap vjp jvp jacobian hessian",
    "traces functions": "cond fori_loop while_loop",
    "through an input op": "from_dlpack load load_npy load_safetensors",
    "through a launch's results": "save save_npy save_safetensors",
    "does not compute tensors": "S broadcast_shapes calibrate can_cast custom_gradient finfo from_rank iinfo in_step "
    "isdtype jit micro_batched mixed_precision op per_rank profile recompute result_type scope should_stop"
    " world_size",
}

# What the planner's catalogue lacks, and then a tensor's own methods, operators and indices.
MORE = [
    *("allclose(x, y)", "array_equal(x, x)", "array_equal(x, v)", "array(x)", "asarray(x, float64, sbp=B)"),
    *("empty_like(x) * 0", "ones_like(x)", "full_like(x, 3)", "stop_gradient([x, y])", "disable_boxing(x)"),
    *("full((m, n), sum(x))", "linalg.matrix_norm(a, ord=2)", "random.bernoulli(key, abs(x))"),
    *("nn.rotary(s, 2)", "nn.rotary(x, i)", "nn.layer_norm(x, bias=w)", "clip(x, a_max=y)"),
    *("random.normal(random.fold_in(key, i[0]), (m, n))", "random.uniform(random.split(random.key(i[1]))[1], 3)"),
    *("x + np.arange(n)", "np.float64(2) * x", "np.ones(n) - x", "x @ ones((n, 2))", "sum([x, y], 0)", "2**x", "x % 2"),
    *("k << 1", "1 | k", "~k", "abs(-x)", "+x", "divmod(k, 2)", "np.exp(x)", "np.sum(x, axis=0)", "np.linalg.inv(a)"),
    *("x.T", "s.mT", "z.real", "z.imag", "z.conj()", "x.reshape(n, m)", "s.transpose(1, 0, 2)", "x.flatten()"),
    *("x.sum(0)", "x.mean(axis=1, keepdims=True)", "x.std(ddof=1)", "x.argmax(1)", "(x > 0).any()", "x.cumsum(0)"),
    *("x.astype(float64)", "x.clip(0, 1)", "x.round(1)", "x.copy()", "x.dot(w)", "x.take(i, 0)", "x.repeat(2, 1)"),
    *("s.diagonal()", "a.trace()", "x.to(sbp=B)", "x.swapaxes(0, 1)", "x[None].squeeze()", "x.flat[3]", "list(a)"),
    *("x[..., None, -1]", "x[1:5:2, ::-1]", "x[i, 1:3]", "x[i, k[:, 0]]", "x[i[0]]", "x[[0, 2], [1, 3]]", "x[()]"),
    *(
        "pad(x, 1, constant_values=2)",
        "special.gammaln(x)",
        "special.erf(x)",
        "concat(s)",
        "x.__round__(1)",
        "x * np.ndim(x)",
        "x.astype(np.result_type(z, 1.0)) + np.iscomplexobj(z)",
        "round(x * 9)",
        "special.betainc(0.5, w * w, 0.25)",
    ),
    *("x[np.array([[1], [0]])]", "x[[]]", "assign(x, (slice(1, 3), 0), v[:2])", "jit(lambda q: q * 2 + 1)(x)"),
]
SOURCES = {
    "zeros": {"shape": (M, N)},
    "ones": {"shape": M, "dtype": int},
    "empty": {"shape": (M, 0)},
    "full": {"shape": (M, N), "fill_value": 2.5},
    "arange": {"start": 2, "stop": 9},
    "linspace": {"start": 0, "stop": 1, "num": 7},
    "eye": {"n_rows": 5, "k": 1},
    "identity": {"n": 5},
    "asarray": {"obj": np.arange(7.0)},
    "fft.fftfreq": {"n": 7},
    "fft.rfftfreq": {"n": 9, "d": 0.5},
    "random.normal": {"key": nk.random.key(1), "shape": (M, N)},
    "random.uniform": {"key": nk.random.key(2), "shape": M, "low": -1},
    "random.integers": {"key": nk.random.key(3), "shape": M, "low": 0, "high": 9},
    "random.bernoulli": {"key": nk.random.key(4), "p": 0.3, "shape": M},
    "random.permutation": {"key": nk.random.key(5), "x": 7},
}
EVERY_CALL = [*(call for calls in CALLS.values() for call in calls), *MORE]


def public_functions():
    modules = {"": nk, "nn.": nk.nn, "linalg.": nk.linalg, "fft.": nk.fft, "random.": nk.random}
    found = {prefix + name: getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    return {name: x for name, x in found.items() if inspect.isfunction(x)}


@pytest.fixture
def job(no_jobs_left):
    return infer.Job("vocabulary")


def test_every_public_function_is_an_op_type_or_says_why_not(job):
    reasons = {name: reason for reason, names in NOT_OPS.items() for name in names.split()}
    assert {name for name in public_functions() if name not in infer.op_types()} == set(reasons)
    for name, reason in reasons.items():
        with pytest.raises(nk.JobError, match=f"{name} cannot be an op of a job, since .*{reason}"):
            job.add_op(name)
    x = job.add_op("input", shape=3).output
    for call in (nk.nonzero, nk.unique, lambda x: x.nonzero()):
        with pytest.raises(nk.JobError, match="depends on the data"):
            call(x)
    for transform in (nk.grad, nk.custom_gradient, nk.recompute, lambda f: nk.micro_batched(f, 2)):
        with pytest.raises(nk.UnsupportedError, match="cannot be applied to a job's tensors"):
            transform(nk.sum)(x)
    for call in (nk.from_local, float, bool, np.asarray, lambda x: x[x > 0], lambda x: x.item()):
        with pytest.raises(nk.TracingError):
            call(x)


def test_the_calls_below_cover_them():
    """`scan` has a file of its own."""
    words = {word for call in [*EVERY_CALL, *SOURCES, "scan"] for word in re.findall(r"[\w.]+", call)}
    functions = public_functions()
    called = {functions[word] for word in words & functions.keys()}
    assert [name for name, x in functions.items() if name in infer.op_types() and x not in called] == []


def operand(name, spec):
    """Return values that suit every call: indices are in range, and square matrices are positive definite."""
    rng = np.random.default_rng(ord(name))
    if spec.dtype == nk.int64:
        return rng.integers(0, N, spec.shape)
    x = rng.normal(size=spec.shape) + (1j * rng.normal(size=spec.shape) if name == "z" else 0)
    return (x @ x.mT + np.eye(N) if name in "as" else np.sort(x) if name == "w" else x).astype(spec.dtype)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)


def assert_inferred_alone(job):
    for op in job.ops.values():
        assert infer.complete_config(op.config) is op.config
        if all(isinstance(x, str | None) for x in op.inputs):
            signature = infer.infer_op(op.config, [x and job.tensor(x).spec for x in op.inputs])
            outputs = [item for x in op.outputs for item in (x.items if x.is_list else [x])]
            assert [(x.shape, x.dtype) for x in signature.outputs] == [(x.shape, x.dtype) for x in outputs]


@pytest.mark.ranks
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("call", EVERY_CALL)
def test_a_call_adds_ops_that_can_be_inferred_and_stored_and_compute_the_same(call, job):
    function = function_of(call.replace("np.", "__import__('numpy')."), M, N)
    specs = dict(zip(operand_names(call), specs_of(call, M, N, nk.Placement("cpu"), [S(0)]), strict=True))
    feeds = {name: operand(name, spec) for name, spec in specs.items()}
    expected = function(*(nk.asarray(feeds[name], sbp=spec.sbp) for name, spec in specs.items()))
    inputs = [job.add_op("input", name=name, shape=x.shape, dtype=x.dtype, sbp=x.sbp) for name, x in specs.items()]
    outputs = function(*(op.output for op in inputs))
    assert_inferred_alone(job)
    for op in list(job.ops.values())[len(inputs) :]:
        assert job.add_op(op.type, op.inputs, **op.attributes).config is op.config
    job.complete(outputs)
    found = infer.Job.from_json(job.to_json(), "loaded").launch(feeds).result()
    for x, eager in zip(outputs, expected, strict=True):
        assert_same(found[x.name], nk.asarray(eager))


@pytest.mark.ranks
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_takes_its_layout_from_the_scope(name, job):
    function, attributes = public_functions()[name], SOURCES[name]
    with nk.scope(sbp=S(0)):
        config = infer.complete_config(name, **attributes)
        bound = inspect.BoundArguments(inspect.signature(function), dict(attributes))
        bound.apply_defaults()
        expected = function(*bound.args, **bound.kwargs)
    assert infer.infer_op(config).output.sbp == job.add_op(config, name="made").output.sbp == (S(0),)
    assert_same(infer.Job.from_json(job.to_json(), "loaded").launch().result()["made/out"], expected)
