"""The reference has every public name, and its examples run."""

import inspect
import re

import docstring_examples
import pytest
import reference_page
from launch import ROOT, run

import nkern as nk

PAGE = reference_page.PAGE.read_text()
ENTRIES = reference_page.all_entries()
COMMON = """
    asarray from_local zeros arange S SBP Placement scope Tensor Tensor.to Tensor.local Tensor.numpy Tensor.sbp sum mean
    reshape concat sort take where matmul einsum jit jit(f).explain grad value_and_grad scan op map_shards save load
    profile nn.softmax nn.attention optim.AdamW random.normal linalg.solve fft kernels kernels.fuse comm.world
    comm.Group.all_reduce comm.Group.broadcast_send comm.Group.all_reduce_async infer.Job infer.Plan
"""


def is_on_the_page(name):
    return re.search(rf"^(- \*\*|Constants: .*|Aliases: .*)`{re.escape(name)}[(`]", PAGE, re.MULTILINE) is not None


def test_the_public_names_and_signatures_are_pinned():
    """A released name or parameter is kept for good, so a line of that file may only be added to."""
    assert reference_page.names().splitlines() == reference_page.NAMES.read_text().splitlines()


def test_the_reference_is_current():
    assert reference_page.page() == PAGE, "Run python tests/support/reference_page.py."


def test_every_function_and_member_has_a_docstring():
    assert not [x.name for x in ENTRIES if (x.signature or x.owner) and not x.doc and not x.alias_of]


def test_every_name_has_a_topic():
    assert reference_page.OTHER_TOPIC not in PAGE, "Add the name's file to TOPICS in reference_page.py."


def test_every_name_of_every_public_module_is_on_the_page():
    submodules = {f"nk.{name}": getattr(nk, name) for name in nk.__all__ if inspect.ismodule(getattr(nk, name))}
    for title, module in {"nk": nk, **submodules}.items():
        assert f"\n## {title}\n" in PAGE
        names = [name for name in getattr(module, "__all__", ()) if f"{title}.{name}" not in submodules]
        assert not [name for name in names if not is_on_the_page(f"{title}.{name}")]


def test_every_member_and_field_is_under_its_class():
    for entry in ENTRIES:
        cls = entry.thing
        if isinstance(cls, type) and not entry.alias_of and not reference_page.is_error(cls):
            text = re.search(rf"^- \*\*`{re.escape(entry.name)}[(`].*?(?=^\S)", PAGE, re.DOTALL | re.MULTILINE)[0]
            ours = [base for base in cls.__mro__ if base.__module__.startswith("nkern")]
            # That base holds no members, only hints for the errors of those that do not exist.
            ours = [base for base in ours if base.__name__ != "PointsToFunctions"]
            names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
            # The first two are for nkern's own use, and `id` is described under `Symbol`.
            names -= {"living", "rank_local", "id"}
            missing = [name for name in names if name[0] != "_" and not re.search(rf"\b{name}\b", text)]
            assert not missing, entry.name


def test_every_class_that_is_returned_is_on_the_page():
    described = {x.thing.__name__ for x in ENTRIES if isinstance(x.thing, type)}
    # `Plan` describes the public part of its steps.
    described |= {"Step", "Kernel", "Collective", "CopyStep"}
    for entry in ENTRIES:
        function = getattr(entry.thing, "fget", None) or getattr(entry.thing, "func", entry.thing)
        if inspect.isroutine(function):
            returned = re.findall(r"nkern[\w.]*\.(\w+)", str(inspect.signature(function).return_annotation))
            assert set(returned) <= described, entry.name


def test_every_error_is_on_the_page():
    sources = [path for folder in ("nkern", "infer", "comm") for path in (ROOT / folder).rglob("*.py")]
    pattern = re.compile(r"^class ([A-Z]\w*(?:Error|Warning))\(", re.MULTILINE)
    errors = {name for path in sources for name in pattern.findall(path.read_text())}
    # It reports a bug in nkern itself.
    errors.remove("VerificationError")
    # The back end catches it, and warns.
    errors.remove("CaptureError")
    # The stencil pass catches it, and leaves the loop as it is.
    errors.remove("UnsuitableError")
    assert not [name for name in errors if not re.search(rf"`[\w.]*\b{name}\(", PAGE)]


def test_every_name_that_the_manual_and_the_examples_use_is_public():
    public = {x.name for x in ENTRIES} | set(reference_page.modules()) | {"nk.__version__"}
    # That page adds functions of its own to the library.
    pages = [path for path in ROOT.glob("docs/*.md") if path.name not in ("extending.md", "reference.md")]
    for path in [ROOT / "README.md", *pages, *ROOT.glob("examples/*.py")]:
        for used in re.findall(
            r"(?<![\w./])(?:nk|comm|kernels|infer)\.[A-Za-z]\w*(?:\.[A-Za-z]\w*)?", path.read_text()
        ):
            parts = ["nk", *used.removeprefix("nk.").split(".")]
            name = ".".join(parts[:3] if ".".join(parts[:2]) in reference_page.modules() else parts[:2])
            is_file = parts[-1] in ("md", "py", "pyi", "png", "svg", "jsonl")
            assert name in public or is_file or name.startswith("nk.special."), f"{path.name} uses {used}"


def test_every_subcommand_is_on_the_page():
    offered = re.findall(r"^    (\w+)", run(["-m", "nkern", "--help"]).stdout, re.MULTILINE)
    assert offered and all(f"`nkern {name}`" in PAGE for name in offered)


def test_the_common_names_have_examples():
    assert {f"nk.{name}" for name in COMMON.split()} <= set(docstring_examples.examples())


@pytest.mark.parametrize("ranks", [None, 3])
def test_the_examples_run(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run([docstring_examples.__file__], ranks)
