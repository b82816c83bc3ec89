import copy
import gc

import pytest
from launch import script

import nkern as nk
from nkern import infer
from nkern.infer.layout import environment

LINE = nk.Placement("cpu", range(3))


def some_symbols():
    spec = infer.TensorSpec.create((5, 3), nk.bfloat16, LINE, nk.S(0))
    config = infer.OpConfig.of("reduce", kind="sum", axes=(0,))
    with nk.scope(LINE), nk.scope(sbp=nk.S(1)) as scope:
        return [LINE, nk.P("max"), spec, scope, config, infer.infer_op(config, [spec]), spec.shard(1)]


def test_symbols_are_interned_and_found_again():
    for symbol, again in zip(some_symbols(), some_symbols(), strict=True):
        assert symbol is again is copy.deepcopy(symbol)
        assert infer.Symbol.from_id(symbol.id) is symbol is type(symbol).from_bytes(symbol.to_bytes())
        assert (symbol.id < 0) == isinstance(symbol, infer.Shard)
        with pytest.raises(AttributeError):
            symbol.__setattr__(next(iter(vars(symbol))), None)


def test_values_that_python_calls_equal_stay_apart():
    values = [0, 0.0, -0.0, False, "0", (0,), None, float("nan"), '"],[']
    configs = [infer.OpConfig.of("constant", value=value) for value in values]
    assert len({config.id for config in configs}) == len(values)
    assert [infer.OpConfig.from_bytes(config.to_bytes()) for config in configs] == configs


def test_format_1_is_read():
    assert nk.Placement.from_bytes(b'nkern-symbol/1 {"Placement":["cpu",[3],[0,1,2],null]}') is LINE


@pytest.mark.parametrize("damage", [lambda b: b[:-3], lambda b: b[1:], lambda b: b.replace(b"[3]", b"[4]"), str])
def test_damaged_bytes_are_refused(damage):
    with pytest.raises(nk.ArgumentError, match="not a serialised Placement"):
        nk.Placement.from_bytes(damage(LINE.to_bytes()))


def test_ids_agree_across_ranks_whatever_the_order():
    result = script(
        """
        shapes = [(2, 3), (4,), (5, 6)]
        specs = {s: nk.infer.TensorSpec.create(s, "float32", sbp=nk.S(0)) for s in shapes[:: 1 - 2 * nk.rank()]}
        ids = nk.comm.world().all_gather(np.array([[*(specs[s].id for s in shapes), specs[4,].shard(nk.rank()).id]]))
        print((ids[0] == ids[1]).tolist())
        """,
        2,
    )
    assert result.stdout.count("[True, True, True, False]") == 2


def test_the_table_stays_bounded():
    def count_after(extents):
        for extent in extents:
            spec = infer.TensorSpec.create((extent,), nk.float32, LINE, nk.S(0))
            infer.infer_op(infer.OpConfig.of("map", function="exp"), [spec])
        gc.collect()
        return infer.symbol_count()

    first = infer.TensorSpec.create((10**6,), nk.int8, LINE).id
    assert count_after(range(5000)) + 50 >= count_after(range(5000, 9000))
    with pytest.raises(KeyError, match="no TensorSpec"):
        infer.TensorSpec.from_id(first)


def test_parse_unites_names_and_maps_machines_to_ranks(monkeypatch):
    monkeypatch.setattr(environment, "machines", lambda: ((0, 2, 4), (1, 3, 5)))
    placement = nk.Placement.parse("cpu", ["1:2", "0:0-1", "0:1"])
    assert placement is nk.Placement("cpu", [5, 0, 2])
    assert placement.machine_devices() == {0: [0, 1], 1: [2]}
    assert nk.Placement("cuda").size == 6


def test_a_cluster_can_be_described_but_holds_no_data():
    placement = nk.Placement.parse("cpu", ["0:0-3", "1:0-3"])
    assert placement.ranks == tuple(range(8))
    assert placement.machine_devices() == {0: [0, 1, 2, 3], 1: [0, 1, 2, 3]}
    with pytest.raises(nk.PlacementError, match="launch more ranks"):
        nk.zeros(3, placement=placement)


@pytest.mark.parametrize("names", [["0"], ["0:3-1"], ["a:1"], [], [3], ["0:0-9999999"], ["0:1,2"], ["-1:0"]])
def test_bad_names_are_refused(names):
    with pytest.raises(nk.PlacementError):
        nk.Placement.parse("cpu", names)


@pytest.mark.parametrize(
    "arguments", [("tpu",), ([0],), *(("cpu", x) for x in ([], [0, 0], [-1], [[0], [1, 2]], [0.5], 3))]
)
def test_bad_placements_are_refused(arguments):
    with pytest.raises(nk.PlacementError):
        nk.Placement(*arguments)


def test_scopes_nest_and_inherit():
    mesh = nk.Placement("cpu", [[0, 1], [2, 3]])
    assert (infer.current_scope().placement, infer.current_scope().sbp) == (nk.Placement("cpu"), (nk.B,))
    with nk.scope(placement=LINE, sbp=nk.S(1)) as outer:
        assert infer.TensorSpec.create((2, 2), int).sbp == (nk.S(1),)
        assert infer.TensorSpec.create((), int).sbp == (nk.B,)
        with nk.scope(sbp=nk.P) as inner:
            assert (inner.placement, inner.parent) == (LINE, outer)
        with pytest.raises(ZeroDivisionError), nk.scope(mesh):
            assert infer.current_scope().sbp == (nk.B, nk.B)
            raise ZeroDivisionError
        assert infer.current_scope() is outer
