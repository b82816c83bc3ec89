"""The drawings of layouts and plans, as text and as HTML."""

import io
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import nkern as nk
from nkern import B, P, S

BLOCK = re.compile(r"ranks? ([\d, -]+)\|\[(.*?)\]")


def spec(shape, ranks, sbp):
    return nk.infer.TensorSpec.create(shape, nk.float32, nk.Placement("cpu", ranks), sbp)


def texts(x):
    """Return the text of each cell of some HTML, having checked that it holds nothing but boxes and text."""
    root = ElementTree.fromstring(x._repr_html_())
    assert {each.tag for each in root.iter()} <= {"div", "span", "table", "tr", "td"}
    assert {name for each in root.iter() for name in each.attrib} <= {"style", "colspan"}
    return ["|".join(cell.itertext()) for cell in root.iter("td")]


def test_a_layout_prints_as_boxes(monkeypatch):
    x = spec((7, 1), [[0, 1], [5, 3]], (S(0), S(1)))
    assert str(x.layout).splitlines()[1:] == [
        "┌────────────┬──────────────────┐",
        "│ rank 0     │ rank 1           │",
        "│ [0:4, 0:1] │ [0:4, 1:1] empty │",
        "├────────────┼──────────────────┤",
        "│ rank 5     │ rank 3           │",
        "│ [4:7, 0:1] │ [4:7, 1:1] empty │",
        "└────────────┴──────────────────┘",
        "4 blocks, 2 of them empty. A shard is from (3, 0), 0 B, to (4, 1), 16 B.",
        "It is on ranks 0-1, 3, 5 only.",
    ]
    assert texts(spec((), [[0, 1], [2, 3]], (P, B))) == ["sum of ranks 0, 2|or sum of ranks 1, 3|[()]"]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert str(x.layout).isascii()


@pytest.mark.parametrize(
    "sbp", [(S(2), S(0), S(1)), (S(1), B, S(1)), (S(2), S(2), S(0)), (B, S(0), B), (S(0), S(0), S(0)), B]
)
def test_each_rank_is_drawn_with_the_block_that_it_holds(sbp, rng):
    x, drawn = spec((5, 3, 4), rng.permutation(8).reshape(2, 2, 2), sbp), {}
    for ranks, index in (BLOCK.match(cell).groups() for cell in texts(x)):
        for run in ranks.split(", "):
            drawn |= dict.fromkeys(range(int(run[0]), int(run[-1]) + 1), index)
    assert drawn == {rank: ", ".join(f"{s.start}:{s.stop}" for s in x.shard(rank).slices) for rank in range(8)}


def test_thousands_of_ranks_fit_a_screen():
    mesh = np.arange(4096).reshape(64, 64)
    for sbp, last in [((S(0), S(1)), "rank 4095|[8064:8192, 8064:8192]"), ((B, S(1)), "ranks 63, 127, …, 4095|")]:
        lines = str((x := spec((8192, 8192), mesh, sbp)).layout).splitlines()
        assert len(lines) < 30 and max(map(len, lines)) <= 80 and texts(x)[-1].startswith(last)


@pytest.mark.ranks
def test_a_tensor_draws_itself_on_any_rank_without_communicating():
    pending, placed = nk.sum(nk.ones(8, sbp=S(0)), keepdims=True), nk.ones(8, placement=nk.Placement("cpu", [0]))
    with nk.comm.record() as calls:
        assert texts(placed) == ["rank 0|[0:8]"]
        assert (
            ("None of it is on rank" in str(placed.layout)) == ("sum of" in texts(pending)[0]) == (nk.world_size() > 1)
        )
    assert not calls


def test_a_plan_shows_where_its_time_goes_however_long_it_is():
    plan = nk.jit(lambda a, b: nk.exp(a @ b)).explain(
        spec((64, 4096), range(4), S(1)), spec((4096, 64), range(4), S(0))
    )
    starts = {line.split()[0]: line for line in str(plan).splitlines()}
    product, reduction, strip = starts["0"], starts["1"], starts["In"]
    assert "█" in product and "░" not in product and "░" in reduction and "█" not in reduction
    marks = strip.split()[2]
    assert re.fullmatch("█+░+█*", marks)
    assert abs(marks.count("░") - len(marks) * plan.step_seconds[1] / sum(plan.step_seconds)) <= 0.5
    odd = "<script>$\x1b$.py:1"
    long = replace(plan, steps=tuple(replace(step, line=odd) for step in plan.steps) * 1700)
    assert len(str(long).splitlines()) < 60 < 5100 < len(long.table().splitlines()) and "\x1b" not in str(long)
    cells = [cell.replace("|", "") for cell in texts(long)]
    assert len(cells) < 300 and cells.count("1,700 x") == 3 and repr(odd)[1:-1] in cells


@pytest.mark.parametrize("repeats", [1, 50])
def test_a_plan_fits_a_terminal_and_loses_nothing(repeats):
    mesh = [[0, 1], [2, 3]]
    a, b = spec((4096, 1024, 8192), mesh, (S(0), S(2))), spec((8192, 16384), mesh, (S(1), S(0)))
    plan = nk.jit(lambda a, b: nk.nn.softmax(nk.nn.gelu(a @ b))).explain(a, b)
    line = f"{'a_long_name_' * 8}.py:1234"
    plan = replace(plan, steps=tuple(replace(step, line=line) for step in plan.steps) * repeats)
    for text in (str(plan), plan.table()):
        assert max(map(len, text.splitlines())) <= 80
        assert line in text.replace("\n", "") and "(S(1), S(0))" in text
        assert all(step.describe().result.partition(" and")[0] in text for step in plan.steps)
