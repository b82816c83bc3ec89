"""MindSpore's fusion estimate: its recorded results, its corners, bad input and the command."""

import json
import math
import os
import random
import subprocess
import sys

import pytest
from launch import ROOT, script

import nkern as nk
from nkern.infer import Error, estimate_calculation_amount, estimate_ops
from nkern.infer.mindspore.json_fields import MAX_BYTES, MAX_DEPTH, MAX_DIGITS, MAX_VALUES
from nkern.tools import command

RECORDS = json.loads((ROOT / "tests/data/mindspore_estimates.json").read_text())["cases"]
AKG = ROOT.parent / "shared/cases/akg_graphs.json"
JUNK = [None, True, 0, -1, -5000, 2.0, math.nan, 10**999, "", "x\n" * 500, "9" * 5000, "InplaceAssign", "\ud800"]
JUNK += [[], {}, [[]], [None], [{}], [[{}]], [10**999] * 9, {"value": 1}]


def tensor(name, shape=(4096,), dtype="float32"):
    return {"tensor_name": name, "shape": shape, "data_type": dtype, "format": "DefaultFormat"}


def op(name, inputs, result, *details):
    slots = [[{"tensor_name": each} if isinstance(each, str) else each] for each in inputs]
    return {"name": name, "attr": None, "input_desc": slots, "output_desc": [tensor(result, *details)]}


def graph(ops, inputs=(), outputs=(), target="cuda"):
    return {"process": target, "op": "k", "input_desc": [[x] for x in inputs], "output_desc": outputs, "op_desc": ops}


def unary(shape=(4096,), dtype="float32", name="Exp", target="cuda"):
    return graph([op(name, ["x"], "y", shape, dtype)], [tensor("x", shape, dtype)], target=target)


def together(*graphs):
    return estimate_ops(json.dumps({"graph_desc": graphs}))


def amount(one):
    return estimate_calculation_amount(json.dumps(one))


def cost(one):
    return together(one).blocks[0], amount(one)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["name"])
def test_recorded_results(record):
    call, given, expected = getattr(nk.infer, record["call"]), record["input"], record["expect"]
    text = given if isinstance(given, str) else json.dumps(given)
    if isinstance(expected, dict):
        with pytest.raises(Error) as caught:
            call(text)
        assert expected["raises"] in [kind.__name__ for kind in type(caught.value).__mro__]
    else:
        assert call(text) == (tuple(expected) if isinstance(expected, list) else expected)


@pytest.mark.skipif(not AKG.exists(), reason="AKG's graphs are not part of this repository")
def test_akg_graphs():
    for record in json.loads(AKG.read_text()):
        assert amount(record["input"]) == record["expect"]
        assert together(record["input"]) == tuple(record["estimate_ops_alone"])


def test_integers_are_exact():
    assert cost(unary([2**700, 2**700])) == (256, 2**1394)
    assert amount(unary([256 * (10**30 + 1)], name="Transpose")) == 4 * (10**30 + 1)


@pytest.mark.parametrize("dtype, size", [("complex64", 8), ("int4", 0), ("int7", 1), ("float8_e5m2", 0), ("", 0)])
def test_item_sizes(dtype, size):
    assert amount(unary([], dtype)) == amount(unary(None, dtype)) == size


def test_dynamic_extents_are_multiplied_in():
    assert cost(unary([-1, 5000])) == (-4, 5000)
    assert cost(unary([-1, 5000], name="Reshape")) == (-39, 512)
    negative = graph([op("Exp", [], "a", [-1, 5000]), op("Exp", ["a"], "b", [10])])
    assert together(negative) == ([1], -19960, "block_fusion", None)
    assert amount(negative) == 0


def test_the_first_declaration_holds_except_that_outputs_replace_inputs():
    ops = [op("Exp", ["x"], "x", "never read", None)]
    assert cost(graph(ops, [tensor("x", [9000])], [tensor("x", [10], "int8")])) == (1, 10)


def test_the_first_writer_stands_for_a_name():
    first, second = op("Reshape", [], "y"), op("Exp", ["x"], "y")
    assert cost(graph([first, second], [tensor("x", [10**6])])) == (32, 1024)
    assert cost(graph([second, first], [tensor("x", [10**6])])) == (4, 8192)


def test_constants_and_names_not_yet_declared_are_not_read():
    assert cost(graph([op("Reshape", [{"tensor_name": "x", "value": None}], "y")], [tensor("x", [10**6])]))[0] == 32
    assert cost(graph([op("Exp", ["later"], "y"), op("Exp", [], "later", [8192])]))[0] == 8


def test_both_dialects_of_a_reduction_agree():
    old = op("ReduceSum", ["x"], "y", [64]) | {"attr": [{"name": "axis", "value": [1], "data_type": "listInt"}]}
    new = op("ReduceSum", ["x", tensor("axis", [1], "int64") | {"value": [1]}], "y", [64])
    assert [cost(graph([each], [tensor("x", [64, 64])])) for each in (old, new)] == [(32, 8)] * 2


def test_inplace_assign_makes_an_output_and_an_alias():
    inputs = [tensor("a"), tensor("z", [12800])]
    assign = op("InplaceAssign", ["a", "y", "z"], "r") | {"attr": {"name": "fake_output", "value": False}}
    ops = [op("Reshape", ["a"], "y"), op("Exp", ["y"], "e"), assign]
    assert cost(graph(ops[:2], inputs)) == (4, 8192)
    assert cost(graph(ops, inputs)) == (32, 1024)
    assert cost(graph([*ops, op("Exp", ["r"], "f")], inputs, [tensor("r")])) == (100, 491)


def test_aicore_has_no_limit_on_operations_and_needs_no_blocks():
    assert together(*[unary([0], target="aicore")] * 100) == ([1] * 100, 1000, "block_fusion", None)


def test_mixed_targets_come_after_earlier_fields_and_before_all_else(caplog):
    assert together(unary([0]), {"process": "cpu"}, 7) is None
    assert "graph_desc[1].process is 'cpu', but the first graph's is 'cuda'" in caplog.text
    with pytest.raises(KeyError):
        together({"process": "cuda"}, unary(target="cpu"))


def test_unknown_operations_draw_one_short_warning(caplog):
    together(unary(name="MatMul"))
    assert not caplog.records
    assert together(*(unary([1], name=f"Odd{index}" * 99) for index in range(50))).blocks == [1] * 50
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("nkern", "WARNING")
    assert "Odd0" in record.message and len(record.message) < 400


@pytest.mark.parametrize(
    "bad, kind, text",
    [
        (graph([op("Exp", [], "y"), {"name": "Exp"}]), KeyError, "op_desc[1].attr is missing"),
        (unary([4, True]), TypeError, "input_desc[0][0].shape[1] must be an integer, not true"),
        (unary([4.0]), TypeError, "input_desc[0][0].shape[0] must be an integer, not 4.0"),
        (unary([math.nan]), TypeError, "input_desc[0][0].shape[0] must be an integer, not nan"),
        (unary(dtype=32), TypeError, "input_desc[0][0].data_type must be a string, not 32"),
        (unary() | {"input_desc": [[]]}, IndexError, "input_desc[0] is empty"),
        (graph([op("InplaceAssign", ["x"], "y")]), IndexError, "op_desc[0].input_desc names 0"),
        (graph([op("Exp", ["x"], "x")], [tensor("x")]), IndexError, "op_desc has no last operation"),
        (unary([-1, 4]), ZeroDivisionError, "op_desc[0].output_desc[0].shape multiplies to -4"),
        (unary([2] * 100_000), ValueError, "input_desc[0][0].shape is too large"),
        (unary(dtype="int" + "9" * 100_000), ValueError, "input_desc[0][0].data_type ends in more than"),
    ],
)
def test_errors_name_the_field(bad, kind, text):
    with pytest.raises(kind) as caught:
        together(unary(), bad)
    assert isinstance(caught.value, Error)
    assert str(caught.value).startswith(f"estimate_ops: graph_desc[1].{text}")


@pytest.mark.parametrize("call", [estimate_ops, estimate_calculation_amount])
@pytest.mark.parametrize("text", ["", "{", '"' + "[" * 500, "]" * 500, "{} {}", b"\xff", b'{"a": "\xe9"}', "\ud800"])
def test_malformed_json_is_logged(call, text, caplog):
    assert call(text) is None
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("nkern", "ERROR")
    assert "malformed JSON" in record.message


@pytest.mark.parametrize("given", [None, {}, ROOT])
def test_only_text_is_taken(given):
    with pytest.raises(Error, match="str or bytes"):
        estimate_ops(given)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_byte_order_marks_and_crlf(mark, encoding):
    text = mark + json.dumps(unary() | {"op": "核"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert estimate_calculation_amount(text.encode(encoding) if encoding else text) == 4096


def with_extra(text):
    return f'{{"graph_desc": [], "extra": {text}}}'


def test_the_limit_on_nesting():
    assert estimate_ops(with_extra("[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)))
    assert estimate_ops(with_extra(json.dumps(["\\", '"' + "[" * 500, '\\"' + "{" * 500])))
    for deep in ("[" * MAX_DEPTH + "]" * MAX_DEPTH, '{"]":' * 100_000, '["\\\\",' * 100_000):
        with pytest.raises(Error, match="nested deeper"):
            estimate_ops(with_extra(deep))


def test_the_limits_on_size():
    with pytest.raises(Error, match="64 MiB"):
        estimate_ops(bytes(MAX_BYTES + 1))
    with pytest.raises(Error, match="values"):
        estimate_ops(with_extra("[" + "0," * MAX_VALUES + "0]"))


def test_the_limit_on_digits_holds_only_where_a_number_is_used():
    assert amount(unary([10**MAX_DIGITS - 1], "int" + "9" * MAX_DIGITS)) > 10**MAX_DIGITS
    assert estimate_ops(with_extra("9" * 10**6))
    with pytest.raises(Error, match=r"input_desc\[0\]\[0\].shape is too large"):
        estimate_calculation_amount(json.dumps(unary([777])).replace("777", "9" * 10**6))


def test_a_long_chain():
    assert cost(graph([op("Exp", [f"t{i}"], f"t{i + 1}") for i in range(5000)])) == (4, 5000 * 4096)


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_junk_in_any_field_gives_a_result_or_a_short_error():
    names = ("amount_inplace_assign", "amount_reduce_axis_1")
    text = json.dumps({"graph_desc": [record["input"] for record in RECORDS if record["name"] in names]})
    choose = random.Random(0)
    for index, _ in enumerate(places(json.loads(text))):
        for junk in [..., *choose.sample(JUNK, 8)]:
            document = json.loads(text)
            holder, key = list(places(document))[index]
            holder[key] = junk
            if junk is ...:
                del holder[key]
            try:
                result = estimate_ops(json.dumps(document))
            except Error as error:
                assert "graph_desc" in error.cause and len(str(error).encode()) < 400
            else:
                assert result is None or all(type(number) is int for number in [*result.blocks, result.gain])


@pytest.mark.parametrize(
    "document, blocks, gain", [(unary(), [4], 0), ({"graph_desc": [unary(), unary()]}, [4, 4], 4096)]
)
def test_the_command_takes_a_graph_or_a_set(document, blocks, gain, tmp_path, capsys):
    (tmp_path / "g.json").write_text(json.dumps(document), "utf-8-sig")
    assert command.main(["estimate", str(tmp_path / "g.json")]) == 0
    expected = {"blocks": blocks, "gain": gain, "fusion_type": "block_fusion", "bottleneck": 4096}
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.symlink_to("/dev/zero"), "64 MiB"),
        (lambda path: path.write_text("{\n,"), "line 2, column 1, which reads ','"),
        (lambda path: path.touch(), "where the text ends"),
        (lambda path: path.write_text("[]"), "the top level must be an object"),
        (lambda path: path.write_text(json.dumps(unary([0], name="Odd"))), "no blocks"),
        (lambda path: path.write_text(json.dumps({"graph_desc": [unary(), unary(target="cpu")]})), "mixed targets"),
    ],
)
def test_the_command_fails_in_one_line(make, text, tmp_path, capsys, caplog):
    make(tmp_path / "g.json")
    assert command.main(["estimate", str(tmp_path / "g.json")]) == 1
    output, errors = capsys.readouterr()
    assert not output and not caplog.records
    assert errors.count("\n") == 1 and "g.json: " in errors and text in errors


def test_the_command_gives_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        command.main(["--version"])
    assert capsys.readouterr().out == f"nkern {nk.__version__}\n"


def test_the_command_reads_standard_input():
    arguments = [sys.executable, "-m", "nkern", "estimate", "-"]
    result = subprocess.run(arguments, input=json.dumps(unary(name="Odd")), capture_output=True, text=True, timeout=60)
    assert (result.returncode, json.loads(result.stdout)["blocks"]) == (0, [32])
    assert result.stderr.startswith("nkern estimate: Unknown operations")


def test_the_command_reports_a_failed_write():
    arguments = [sys.executable, "-m", "nkern", "estimate", "-"]
    with open(os.devnull) as unwritable:
        result = subprocess.run(
            arguments, input=json.dumps(unary()), stdout=unwritable, stderr=subprocess.PIPE, text=True, timeout=60
        )
    assert (result.returncode, result.stderr) == (1, "nkern estimate: standard output: Bad file descriptor.\n")


def test_estimating_starts_neither_mpi_nor_a_compiler():
    result = script(
        """
        import sys, nkern.tools.command
        print(nk.infer.estimate_ops('{"graph_desc": []}').blocks, {"mpi4py", "numba"} & sys.modules.keys())
        """
    )
    assert result.stdout == "[] set()\n"
