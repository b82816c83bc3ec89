"""Records jobs in format `nkern-job/1`, with what they compute, into jobs_format_1.json.gz.

It was run with version 0.1.0, whose files every later version must load. Running it again would defeat the test.
Each job is stored for one rank and for three, and together they hold every op type and every primitive.
"""

import gzip
import json
from pathlib import Path

import numpy as np

import nkern as nk
from nkern import B, P, S, infer

_X = np.sin(np.arange(1.0, 21.0)).reshape(5, 4)
FEEDS = {
    "x": _X,
    "y": np.cos(np.arange(20.0)).reshape(5, 4) + 2,
    "a": _X.T @ _X + np.eye(4),
    "s": np.sin(np.arange(40.0)).reshape(2, 1, 5, 4),
    "v": np.linspace(-1, 1, 5),
    "w": np.linspace(0.5, 2, 4),
    "k": np.arange(20).reshape(5, 4) % 3 + 1,
    "i": np.array([3, 0, 2, 2, 1]),
}

# The inputs and attributes of the types that do not simply take "x", or "x" and "y".
CALLS = {
    "constant": ("", {"shape": (5, 2), "value": 1.5, "sbp": S(0)}),
    "variable": ("", {"shape": (5, 2), "initial": 0.25, "dtype": "float64"}),
    "to": ("x", {"sbp": S(1)}),
    "make_list": ("xy", {}),
    "list_item": ("xy", {"index": -1}),
    "split": ("x", {"sizes": (1, 3), "axis": 1}),
    "concat": ("xy", {"axis": 1}),
    "stack": ("xy", {}),
    "where": ("kxy", {}),
    "clip": (["x", -0.5, None], {}),
    "astype": ("x", {"dtype": "float32"}),
    "sum": ("x", {"axis": 0, "keepdims": True}),
    "var": ("x", {"axis": 0, "correction": 1}),
    "matmul": ("xa", {}),
    "tensordot": ("xy", {"axes": ((0,), (0,))}),
    "reshape": ("x", {"shape": (2, 10)}),
    "broadcast_to": ("x", {"shape": (2, 5, 4)}),
    "squeeze": ("s", {}),
    "slice": ("x", {"start": 1, "step": 2}),
    "take": ("xi", {"axis": 0}),
    "take_along_axis": ("xk", {}),
    "roll": ("x", {"shift": 2, "axis": 0}),
    "tile": ("x", {"reps": (2, 1)}),
    "pad": ("x", {"pad_width": ((1, 0), (0, 2)), "value": 3}),
    "diff": ("xy", {"axis": 0, "n": 2}),
    "diagonal": ("s", {"offset": 1}),
    "cumulative_sum": ("x", {"axis": 0, "include_initial": True}),
    "cumulative_prod": ("x", {"axis": 1}),
    "sort": ("x", {"axis": 0, "descending": True}),
    "top_k": ("x", {"k": 2, "axis": 0, "output": 1}),
    "searchsorted": ("vx", {"side": "right"}),
    "segment_sum": ("xi", {"num_segments": 4}),
    "bincount": ("iv", {"length": 6}),
    "quantile": ("xw", {}),
    "einsum": ("xy", {"subscripts": "ij,ik->jk"}),
    "solve": ("aw", {}),
    "slogdet": ("a", {"output": 1}),
    "qr": ("x", {"output": 1}),
    "svd": ("x", {"full_matrices": False, "output": 1}),
    "layer_norm": (["x", None, "w"], {"eps": 0.1}),
    "rms_norm": ("xw", {}),
    "attention": ("sss", {"causal": True, "scale": 0.3}),
    "rotary": ("si", {"base": 100.0}),
    "embedding": ("ix", {"padding_idx": 0}),
    "cross_entropy": ("xi", {"reduction": "sum", "ignore_index": 2}),
    **{name: ("a", {}) for name in ("cholesky", "inv", "det", "eigh", "eigvalsh")},
    **{name: ("y", {}) for name in ("log", "log2", "log10", "sqrt", "acosh")},
    "pow": ("yx", {}),
}


def inputs_of(job):
    for name, x in FEEDS.items():
        job.add_op("input", name=name, shape=x.shape, dtype=x.dtype, sbp=B if name == "w" else S(0))


def every_type(job):
    inputs_of(job)
    fraction = job.add_op("multiply", ["w/out", 0.4])
    for name, kind in infer.op_types().items():
        if name in ("input", "to_mirrored", "to_global", "watch", "watch_gradient"):
            continue
        usual = ("kk" if name.startswith("bitwise") else "xy")[: len(kind.inputs)]
        letters, attributes = CALLS.get(name, (usual, {}))
        inputs = [f"{x}/out" if isinstance(x, str) else x for x in letters]
        job.add_op(name, [inputs[0], fraction] if name == "quantile" else inputs, **attributes)
    job.add_op("quantile", ["x/out", fraction], axis=0, skip_nan=True, keepdims=True)
    job.add_op("split", "x/out", sizes=(2, 3))
    job.add_op("exp", "split_1/out#1")
    job.add_op("negative", "split_1/out")
    job.complete([op.output for op in job.ops.values() if op.type != "input"])
    return job


def mirrored_training(job):
    inputs_of(job)
    weight = job.add_op("variable", name="weight", shape=(4, 4), dtype="float64", initial=0.5)
    parts = [job.add_op("to_mirrored", x) for x in ("x/out", weight)]
    logits = job.add_op("to_global", job.add_op("matmul", parts), sbp=S(0))
    job.add_op("to_global", job.add_op("sum", parts[0]), sbp=P)
    job.train(job.add_op("cross_entropy", [logits, "i/out"]), nk.optim.AdamW(0.1), loss_scale=4)
    job.watch(logits, print)
    job.watch(logits, print, gradient=True)
    job.complete()
    return job


def movement(x, y, a, s, v, w, k, i):
    z = x.copy()
    z[1:3] = y[:2]
    z[i] += 1
    counted = nk.arange(5)[:, None] + nk.ones((5, 4), sbp=S(0))
    return [z, counted, x.T @ y, x[i], x[::-1], nk.concat([x, y]).reshape(-1), nk.pad(x, 1, "reflect"), x.to(sbp=B)]


def routines(x, y, a, s, v, w, k, i):
    found = [nk.sort(v), nk.cumsum(x, 0), nk.linalg.solve(a, w), nk.linalg.qr(x)[1] ** 2, nk.fft.rfft(x, axis=0)]
    key = nk.random.key(7)
    return [*found, nk.median(x, 0), nk.argmax(x, 0), k**k, nk.random.normal(key, (5, 2), float, sbp=S(0))]


def gradients(x, y, a, s, v, w, k, i):
    def loss(x, s, w):
        attended = nk.nn.attention(s, s, s, causal=True)
        return nk.nn.cross_entropy(nk.nn.layer_norm(x, w), i) + nk.sum(attended**2) + nk.max(x[i])

    return list(nk.grad(loss, (0, 1, 2))(x, s, w))


def traced(function):
    specs = [infer.TensorSpec.create(x.shape, x.dtype, None, B if name == "w" else S(0)) for name, x in FEEDS.items()]
    return nk.jit(function).job(*specs)


def built(ranks):
    with nk.scope(nk.Placement("cpu", range(ranks))):
        jobs = {f.__name__: f(infer.Job(f"{f.__name__} {ranks}")) for f in (every_type, mirrored_training)}
        return jobs | {f.__name__: traced(f) for f in (movement, routines, gradients)}


def listed(x):
    if isinstance(x, list):
        return [listed(item) for item in x]
    x = x.numpy()
    return {"dtype": x.dtype.name, "real": x.real.tolist(), "imag": x.imag.tolist() if x.dtype.kind == "c" else 0}


if __name__ == "__main__":
    record = {"feeds": {name: x.tolist() for name, x in FEEDS.items()}, "jobs": {}}
    record["types"] = {
        name: {
            "inputs": kind.inputs,
            "required": kind.required,
            "defaults": {key: repr(x) for key, x in kind.defaults.items()},
        }
        for name, kind in infer.op_types().items()
    }
    three = built(3)
    for name, job in built(1).items():
        job.launch(FEEDS).result()
        results = {key: listed(x) for key, x in job.launch(FEEDS).result().items()}
        texts = {"1": job.to_json(), "3": three[name].to_json()}
        record["jobs"][name] = {"texts": texts, "second_results": results}
    Path(__file__).with_name("jobs_format_1.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))
