"""Every family of kernel compiles to a cubin, for two architectures, and its code is what the design needs."""

import re
from dataclasses import replace

import pytest

import nkern as nk
from nkern import nn
from nkern.backends.cuda import launches, loader, rewriting
from nkern.backends.cuda.bodies import Code, Scatter

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy")]

GPU, IDS = nk.Placement("cuda", [0]), "ids"


def pulled(f):
    return nk.grad(lambda g, *xs: nk.sum(f(*xs) * g), 1)


def adamw(p, g, mean, square):
    return nk.optim.AdamW().update(g, {"step": 3, "mean": mean, "square": square}, p)


# A function, its operands' shapes, and the schedule of its main kernel.
FAMILIES = {
    "flat": (lambda x, y: nn.gelu(x) * y + nk.tanh(x) / nk.log(y), [(1000, 1001)] * 2, "flat"),
    "broadcast": (lambda x, b: nn.silu(x + b), [(512, 1024), (1024,)], "flat"),
    "AdamW": (adamw, [(10**6,)] * 4, "flat"),
    "short rows": (nn.softmax, [(4096, 128)], "row"),
    "long rows": (nn.softmax, [(4096, 8192)], "row"),
    "the longest kept rows": (nn.rms_norm, [(4096, 32768), (32768,)], "row"),
    "streamed rows": (nn.log_softmax, [(512, 2**18)], "row"),
    "layer norm": (nn.layer_norm, [(4096, 4096), (4096,), (4096,)], "row"),
    "its gradient": (pulled(nn.layer_norm), [(4096, 4096)] * 2, "row"),
    "cross-entropy": (lambda x, ids: nn.cross_entropy(x, ids, reduction="none"), [(4096, 32000), IDS], "row"),
    "argmax": (lambda x: x.argmax(1), [(4096, 1024)], "row"),
    "columns": (lambda x: nn.softmax(x, 0), [(200, 65536)], "column"),
    "cut columns": (lambda x: x.sum(0), [(65536, 768)], "column"),
    "cut rows": (nk.var, [(2**24,)], "row"),
    "gather": (lambda table, ids: nn.embedding(ids, table), [(50257, 768), IDS], "flat"),
    "attention": (lambda q: nn.attention(q, q, q, True), [(2, 8, 128, 64)], "row"),
}


def fits(function, shapes, dtype, architecture=(9, 0)):
    specs = [nk.infer.TensorSpec.create(*((4096, nk.int64) if s is IDS else (s, dtype)), GPU) for s in shapes]
    kernels = [x for step in nk.jit(function).explain(*specs).kernels for x in step.members]
    parts = [part for kernel in kernels for part in rewriting.rewritten(kernel) if getattr(part, "kind", "") == "rows"]
    return [
        launches.choose([part], True, architecture)[1][0]
        for part in sorted(parts, key=lambda x: (-x.views[0].size, -len(x.program)))
    ]


def assert_sound(code, architecture):
    found = loader.compiled(code, architecture)
    assert found.cubin.startswith(b"\x7fELF") and ".target sm_{}{}".format(*architecture) in found.ptx
    assert found.spills == 0 and ".local" not in found.ptx
    assert not re.search(r"\.f64\b", found.ptx)
    return found.ptx


def forms():
    """Give each family for each architecture and dtype. The short run takes one of those, by turns."""
    targets = [((8, 0), "float32"), ((9, 0), "bfloat16"), ((9, 0), "float32"), ((8, 0), "float16")]
    for turn, family in enumerate(FAMILIES):
        for at, (architecture, dtype) in enumerate(targets):
            marks = () if turn % len(targets) == at else pytest.mark.long
            yield pytest.param(family, architecture, dtype, marks=marks, id=f"{family}-sm_{architecture[0]}0-{dtype}")


@pytest.mark.parametrize("family, architecture, dtype", list(forms()))
def test_no_spills_no_float64_and_wide_loads(family, architecture, dtype):
    function, shapes, schedule = FAMILIES[family]
    found = fits(function, shapes, dtype, architecture)
    sources = [assert_sound(Code((fit.body,), fit.threads), architecture) for fit in found]
    assert found[0].body.schedule == schedule
    assert re.search(r"ld\.global(\.nc)?\.v4\.[ufb]32", sources[0])
    assert ("shfl.sync" in sources[0]) == (schedule == "row")


@pytest.mark.parametrize("architecture", [pytest.param((8, 0), marks=pytest.mark.long), (9, 0)])
def test_scatters_and_shared_launches(architecture):
    for dtype in (nk.float32, nk.bfloat16):
        assert "atom" not in assert_sound(Code((Scatter(dtype),)), architecture)
    bodies = tuple(fits(*FAMILIES[name][:2], "float32")[0].body for name in ("AdamW", "short rows", "columns"))
    assert "ld.global.v4" in assert_sound(Code(bodies, is_tabled=True), architecture)


@pytest.mark.parametrize("length, group", [(128, 32), (1024, 32), (4096, 256), (32768, 512)])
def test_a_row_that_fits_is_read_once(length, group):
    (fit,) = fits(nn.softmax, [(4096, length)], "float32")
    source = loader.compiled(Code((fit.body,), fit.threads), (9, 0)).ptx
    assert (fit.body.group, source.count("ld.global") * 4 * group) == (group, length)
    assert ("bar.sync" in source) == (group > 32)


def test_the_checks_would_notice():
    (fit,) = fits(nn.softmax, [(4096, 32768)], "float32")
    greedy = Code((replace(fit.body, depth=64),), fit.threads)
    assert loader.spills(greedy, (9, 0))
    with pytest.raises(AssertionError):
        assert_sound(Code((fits(nk.exp, [(100,)], "float64")[0].body,)), (9, 0))
