"""Completing and inferring one op, outside any job."""

import numpy as np
import pytest

import nkern as nk
from nkern import B, P, S, infer
from nkern.infer import complete_config, infer_op

LINE = nk.Placement("cpu", range(3))
KEY = nk.random.key(0)


def spec(shape, sbp=B, dtype="float32", **options):
    return infer.TensorSpec.create(shape, dtype, LINE, sbp, **options)


def test_a_composite_is_inferred_with_the_layouts_that_it_needs():
    rows = spec((7, 4), S(0))
    assert infer_op(complete_config("softmax"), [rows]) is infer.OpSignature((rows,), rows)
    assert infer_op(infer.OpConfig.of("nn.softmax"), [spec((7, 4), P)]).inputs[0].sbp == (B,)
    assert infer_op(complete_config(nk.sum, axis=0), [rows]).output.sbp == (P,)
    assert infer_op(complete_config("add", b=1.5), [spec(7, S(0), "int32")]).output is spec(7, S(0), "float64")
    normed = infer_op(complete_config("layer_norm"), [rows, None, spec(4)])
    assert (len(normed.inputs), normed.outputs) == (2, (rows,))
    elsewhere = nk.Placement("cpu", [5, 6])
    moved = infer_op(complete_config("exp", placement=elsewhere), [rows])
    assert moved.inputs[0].placement is moved.output.placement is elsewhere


def test_an_op_may_have_several_results_or_none():
    x = spec((7, 4), S(0))
    signature = infer_op(complete_config("top_k", k=2), [x])
    assert signature.outputs == (spec((7, 2), S(0)), spec((7, 2), S(0), "int64"))
    assert signature.output is signature.outputs[0] and infer.Symbol.from_bytes(signature.to_bytes()) is signature
    assert infer_op(complete_config("top_k", k=2, output=1), [x]).outputs == signature.outputs[1:]
    assert [y.shape for y in infer_op(complete_config("split", sizes=(1, 3), axis=1), [x]).outputs] == [(7, 1), (7, 3)]
    assert infer_op(complete_config("watch"), [x]).outputs == ()


def test_sources_and_mirrored_tensors():
    with nk.scope(LINE, S(0)):
        configs = [
            complete_config("input", shape=(7, 4)),
            complete_config("constant", shape=(7, 4), value=np.arange(4)),
            complete_config("normal", key=KEY, shape=(7, 4)),
        ]
        variable = complete_config("variable", shape=(7, 4), initial=complete_config("normal", key=KEY))
        own = infer_op(complete_config("input", shape=(2, 4), mirrored=True)).output
    for signature in map(infer_op, [*configs, variable]):
        assert (signature.inputs, repr(signature.output)) == ((), repr(spec((7, 4), S(0))))
    assert own is spec((2, 4), mirrored=True) is infer_op(complete_config("relu"), [own]).output
    assert infer_op(complete_config("to_global", sbp=S(0)), [own]).output is spec((6, 4), S(0))
    assert infer_op(complete_config("to_mirrored"), [spec((7, 4), S(0))]).output is spec((3, 4), mirrored=True)


def test_the_primitives_of_an_op_are_inferred_as_primitives():
    def f(x, s):
        x[1:] = nk.concat([x[:3], x[:3].T.reshape(3, 4)]) @ nk.ones((4, 4), x.dtype, placement=LINE)
        return nk.grad(lambda s: nk.nn.attention(s, s, s).sum())(s)

    job = nk.jit(f).job(spec((7, 4), S(0)), spec((3, 1, 5, 4), S(0)))
    for config, signature in (pair for op in job.ops.values() for pair in op.primitives):
        assert infer_op(config, signature.inputs).output.shape == signature.output.shape


def test_layout_rules():
    def rules(name, *specs, **attributes):
        return str(infer.layout_rules(complete_config(name, **attributes), specs))

    assert (
        rules("matmul", spec((8, 6)), spec((6, 8))) == "[B, B -> B, S(0), B -> S(0), S(1), S(0) -> P, B, S(1) -> S(1)]"
    )
    assert rules("softmax", spec((8, 6, 4)), axis=1) == "[B -> B, S(0) -> S(0), S(2) -> S(2)]"
    assert rules("layer_norm", spec((8, 6)), spec(6)) == "[B, B -> B, B, S(0) -> S(1), S(0), B -> S(0)]"
    with pytest.raises(nk.ArgumentError, match="no rules"):
        infer.layout_rules(complete_config("to", sbp=B), [spec(3)])


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("softmax", {"axis": "last"}, "must be an integer"),
        ("sum", {"keepdims": 1}, "must be a bool"),
        ("sum", {"axis": (0, 0)}, "twice"),
        ("mean", {"dtype": "real"}, "not a dtype"),
        ("gelu", {"approximate": "fast"}, "'none', 'tanh'"),
        ("dropout", {"p": 1.5, "key": KEY}, "p is 1.5"),
        ("dropout", {"p": 0.5, "key": 0}, "must be a key"),
        ("top_k", {"k": -1}, "negative"),
        ("top_k", {"k": 1, "output": 2}, "no output 2"),
        ("percentile", {"q": 101}, "between 0 and 1"),
        ("bincount", {"length": -1}, "length is -1"),
        ("reshape", {"shape": (-1, -1)}, "Only one"),
        ("pad", {"pad_width": -1}, "negative"),
        ("slice", {"step": 0}, "zero"),
        ("einsum", {"subscripts": "i$->"}, "not subscripts"),
        ("einsum", {"subscripts": "ij,...->k"}, "no operand"),
        ("split", {}, "needs the attribute"),
        ("split", {"sizes": (-1, 2)}, "negative"),
        ("to", {"sbp": "B"}, "must be an SBP"),
        ("variable", {"shape": 3, "initial": np.ones(4)}, "broadcast"),
        ("constant", {"shape": 3, "value": 300, "dtype": "int8"}, "does not fit"),
        ("integers", {"key": KEY, "shape": 3, "low": 5, "high": 5}, "low|high|no integer"),
    ],
)
def test_values_are_checked(name, attributes, message):
    with pytest.raises(nk.Error, match=message) as caught:
        complete_config(name, **attributes)
    assert "B on Placement" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "attributes", "shapes"),
    [
        ("top_k", {"k": 1000}, [(2000,)]),
        ("unstack", {"output": 7}, [(8, 2)]),
        ("transpose", {"axes": (5, 4, 3, 2, 1, 0)}, [(1,) * 6]),
        ("pad", {"pad_width": ((1, 1),) * 5}, [(1,) * 5]),
        ("pad", {"pad_width": 20, "mode": "reflect"}, [(30,)]),
        ("norm", {"ord": "nuc", "axis": (4, 5)}, [(2,) * 6]),
        ("split", {"indices_or_sections": 7}, [(14,)]),
        ("einsum", {"subscripts": "...ij, j -> i..."}, [(5, 2, 3), (3,)]),
        ("squeeze", {"axis": 0}, [(1, 2)]),
        ("tensordot", {"axes": 5}, [(2,) * 5] * 2),
        ("embedding", {"padding_idx": 99}, [(2,), (100, 3)]),
        ("rotary", {"base": 5.0}, [(7, 6), (7,)]),
        ("diff", {"n": 9, "axis": 5}, [(1, 1, 1, 1, 1, 10)]),
    ],
)
def test_values_that_suit_only_some_inputs_pass(name, attributes, shapes):
    kinds = ["int64", "float32"] if name == "embedding" else ["float32"] * 2
    specs = [spec(shape, B, kinds[at]) for at, shape in enumerate(shapes)]
    assert infer_op(complete_config(name, **attributes), specs).outputs
