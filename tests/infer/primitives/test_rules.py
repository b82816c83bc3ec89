"""The generic test of every layout rule that any op record claims.

Inputs are cut into uneven, empty and mixed-sign pieces. Each rank's plan runs on its pieces with NumPy, in this
one process, and the pieces of the output must make up what plain NumPy gives for the whole.
"""

import itertools

import numpy as np
import pytest
import reference
from layouts import pieces, quarters

import nkern as nk
from nkern.backends.numpy.kernels import REDUCERS
from nkern.infer import OpConfig, TensorSpec, infer_op
from nkern.infer.ir import verifier
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.op import OPS, Factored
from nkern.infer.passes.planner import make_plan
from nkern.infer.primitives.configs import primitive
from nkern.runtime.running.program import Program
from nkern.tools.checking import MESHES, signatures, wholes

F, I = np.float64, np.int64  # noqa: E741
WINDOW = ((1, 2, 3, None), (3, -1, 3, None), (0, 1, 4, None))
KEY = np.s_[1:7:2, 3:0:-1, :]


def updated(x, value):
    x = x.copy()
    x[KEY] = value
    return x


def gathered(x, index):
    inside = (index >= 0) & (index < x.shape[1])
    return np.where(inside, np.take_along_axis(x, index * inside, 1), 0)


def scattered(layout, index, values):
    hits = index[:, :, None] == np.arange(layout.shape[1])[:, None]
    return (hits * values[:, :, None]).sum(1).sum(tuple(np.flatnonzero(np.array(layout.shape) == 1)), keepdims=True)


def attended(q, k, v, scale, mask=None):
    return reference.attention(q, k, v, True, mask, scale)


def attention_gradient(index, finished):
    def gradient(*arrays):
        *operands, g = arrays
        steps = 1e-5 * np.eye(operands[index].size).reshape(-1, *operands[index].shape)
        ends = [
            [
                np.sum(g * attended(*operands[:index], operands[index] + side * step, *operands[index + 1 :]))
                for step in steps
            ]
            for side in (1, -1)
        ]
        return np.subtract(*ends).reshape(steps.shape[1:]) / 2e-5 / (1 if index == 2 or finished else operands[3])

    return gradient


def reshapes():
    pairs = [((6, 4), (4, 6)), ((2, 12), (2, 3, 4)), ((3, 1, 4), (1, 12)), ((1, 6), (1, 2, 3)), ((3, 0), (3, 2, 0))]
    return [("reshape", {"shape": new}, [(old, F)], lambda x, new=new: x.reshape(new)) for old, new in pairs]


CASES = [
    ("map", {"function": "add"}, [((5, 1, 3), F), ((4, 3), F)], np.add),
    ("map", {"function": "subtract"}, [((1, 3), I), ((), I)], np.subtract),
    ("map", {"function": "negative"}, [((5,), F)], np.negative),
    ("map", {"function": "multiply"}, [((5, 2), F), ((5, 1), F)], np.multiply),
    ("map", {"function": "where"}, [((5, 1), bool), ((2,), F), ((), F)], np.where),
    ("map", {"function": "cast", "dtype": nk.int64}, [((5,), F)], lambda x: x.astype(I)),
    *reshapes(),
    ("transpose", {"axes": (2, 0, 1)}, [((2, 3, 4), F)], lambda x: x.transpose(2, 0, 1)),
    ("broadcast", {"shape": (2, 3, 4)}, [((3, 1), F)], lambda x: np.broadcast_to(x, (2, 3, 4))),
    ("slice", {"window": WINDOW}, [((8, 5, 4), F)], lambda x: x[KEY]),
    ("update", {"window": WINDOW}, [((8, 5, 4), F), ((3, 3, 4), F)], updated),
    ("concat", {"axis": 1}, [((5, 2), F), ((5, 0), F), ((5, 3), F)], lambda *xs: np.concatenate(xs, 1)),
    *(
        (
            "reduce",
            {"kind": kind, "axes": (0, 2)},
            [((3, 4, 2), dtype)],
            lambda x, f=f: f.reduce(x, (0, 2), x.dtype, None, True),
        )
        for (kind, f), dtype in itertools.product(REDUCERS.items(), [F, I])
    ),
    (
        "call",
        {
            "routine": "searchsorted",
            "notation": "n, ... -> ...",
            "results": (((3, 4), nk.int64),),
            "output": 0,
            "options": (("side", "left"),),
        },
        [((1,), F), ((3, 4), F)],
        np.searchsorted,
    ),
    (
        "call",
        {
            "routine": "top_k",
            "notation": "i _ j -> i _ j, i _ j",
            "results": (((3, 2, 4), nk.float64), ((3, 2, 4), nk.int64)),
            "output": 1,
            "options": (("axis", 1), ("descending", False)),
        },
        [((3, 5, 4), F)],
        lambda x: np.argsort(x, 1, stable=True)[:, :2],
    ),
    ("matmul", {}, [((2, 1, 4, 5), F), ((3, 5, 2), F)], np.matmul),
    ("gather", {"axis": 1}, [((3, 7, 1), F), ((1, 5, 2), I)], gathered),
    ("scatter_add", {"axis": 1}, [((3, 7, 1), F), ((1, 5, 2), I), ((3, 5, 2), F)], scattered),
    ("scatter_add", {"axis": 1}, [((1, 7, 2), F), ((3, 5, 1), I), ((3, 5, 2), F)], scattered),
    ("attention", {"causal": True}, [((2, 6, 4, 3), F), ((2, 3, 5, 3), F), ((2, 3, 5, 2), F), ((), F)], attended),
    (
        "attention",
        {"causal": True},
        [((2, 3, 4, 3), F), ((1, 1, 3, 3), F), ((1, 1, 3, 2), F), ((), F), ((1, 3, 4, 3), bool)],
        attended,
    ),
    *(
        (
            "attention_gradient",
            {"causal": True, "operand": index, "finished": finished},
            [(s, F) for s in shapes],
            attention_gradient(index, finished),
        )
        for finished in (False, True)
        for index, shapes in enumerate(
            [
                [(2, 4, 3, 2), (2, 2, 4, 2), (2, 2, 4, 3), (), (2, 4, 3, 3)],
                [(2, 4, 3, 2), (1, 2, 4, 2), (1, 2, 4, 3), (), (1, 1, 3, 4), (2, 4, 3, 3)],
                [(2, 3, 3, 2), (2, 1, 2, 2), (2, 1, 2, 3), (), (2, 3, 3, 3)],
            ]
        )
    ),
]


def test_every_record_has_a_case():
    # These are never lowered. The micro-batches' own tests run them under every layout.
    outlined = {"take_part", "join_parts", "sum_parts"}
    assert {case[0] for case in CASES} | outlined == {name for name, op in OPS.items() if issubclass(op, Factored)}


def run_by_pieces(config, signature, arrays, rng):
    """Return the whole output, after checking that ranks which should hold copies do."""
    graph, output = Graph(), signature.output
    inputs = tuple(graph.input(spec, None) for spec in signature.inputs)
    op, index = primitive(config)
    graph.values.append(Value(graph, op, inputs, signature, output, "", "", output=index))
    parts = [pieces(array, x.placement, x.sbp, rng, x.spec.cuts) for array, x in zip(arrays, inputs, strict=True)]

    def shard_of(rank):
        plan = make_plan(graph, graph.values[-1:], rank)
        assert not plan.collectives
        return Program.on_arrays(plan).run([part[rank].copy() for part in parts])[0]

    copies = wholes(output, shard_of)
    np.testing.assert_allclose(copies, [copies[0]] * len(copies), atol=1e-12)
    return copies[0]


@pytest.mark.parametrize("mesh", MESHES, ids=["line", "mesh"])
@pytest.mark.parametrize("name, attributes, operands, whole", CASES, ids=[case[0] for case in CASES])
def test_every_rule_is_right(name, attributes, operands, whole, mesh, rng, setting, planned):
    setting("NKERN_TARGET", "numpy")
    placement, config = nk.Placement("cpu", mesh), OpConfig.of(name, **attributes)
    arrays = [quarters(rng, shape, dtype) for shape, dtype in operands]
    specs = [TensorSpec.create(array.shape, array.dtype, placement) for array in arrays]
    expected, tolerance = whole(*arrays), 1e-6 if name == "attention_gradient" else 1e-12
    for choice, signature in signatures(*primitive(config), specs, rng, 4 // placement.ndim):
        found = run_by_pieces(config, signature, arrays, rng)
        np.testing.assert_allclose(found, expected, atol=tolerance, err_msg=f"{choice}")


def test_a_wrong_rule_would_be_caught(rng, monkeypatch):
    monkeypatch.setattr(verifier, "is_on", False)
    placement, config = nk.Placement("cpu", range(3)), OpConfig.of("map", function="abs")
    pending = TensorSpec.create((9,), F, placement, nk.P)
    x = quarters(rng, 9, F)
    assert not np.allclose(run_by_pieces(config, nk.infer.OpSignature((pending,), pending), [x], rng), abs(x))


def test_sources_and_mirrored_operands():
    placement = nk.Placement("cpu", range(3))
    spec = TensorSpec.create((4, 2), F, placement, nk.S(0))
    assert infer_op(OpConfig.of("constant", spec=spec, value=1.0)).output is spec
    mirrored, add = TensorSpec.create((4, 2), F, placement, mirrored=True), OpConfig.of("map", function="add")
    assert infer_op(add, [mirrored, mirrored]).output is mirrored
    with pytest.raises(nk.PlacementError, match="mirrored and global"):
        infer_op(add, [mirrored, spec])
    for config, upstream in [
        (add, [spec]),
        (add, []),
        (OpConfig.of("no such op"), []),
        (OpConfig.of("reduce"), [spec]),
    ]:
        with pytest.raises(nk.ArgumentError):
            infer_op(config, upstream)
