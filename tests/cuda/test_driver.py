"""The module that touches CuPy: its calls beside CuPy's real signatures, and what it says when it cannot work."""

import ast
import inspect
import json
import re
import types
from pathlib import Path

import pytest
from launch import ROOT, script

import nkern as nk
from nkern.codegen.cuda import driver

pytestmark = pytest.mark.cuda

# Another process looks, since here the stand-in may have taken CuPy's name.
DESCRIBE = """
    import cupy, inspect, json, functools
    found = {}
    for path in PATHS:
        x = functools.reduce(getattr, path.split("."), cupy)
        candidates = [x, x.__init__] if isinstance(x, type) else [x]
        lines = [line.strip() for y in candidates for line in str(y.__doc__).splitlines()]
        found[path] = x if isinstance(x, int) else lines
    print(json.dumps(found))
"""


def members(module, prefix=""):
    for name, x in vars(module).items():
        if isinstance(x, types.ModuleType):
            yield from members(x, f"{prefix}{name}.")
        elif not name.startswith("_"):
            yield prefix + name, x


def test_the_stand_in_has_cupys_names_parameters_and_constants(cupy):
    import gpu

    ours = dict(members(gpu.STAND_IN))
    ours |= {
        f"cuda.{kind.__name__}.{name}": getattr(kind, name)
        for kind, name in [(gpu.Event, "record"), (gpu.Event, "synchronize"), (gpu.Stream, "synchronize")]
    }
    theirs = json.loads(script(DESCRIBE.replace("PATHS", repr(list(ours)))).stdout)
    for path, x in ours.items():
        if isinstance(x, int):
            assert x == theirs[path], path
        elif path != "asarray":
            signature = next(
                match[1] for line in theirs[path] if (match := re.fullmatch(r"[\w.]+\((?!\*args)(.*)\)( -> .*)?", line))
            )
            names = [
                re.search(r"(\w+)(:.*)?$", part.partition("=")[0].strip())[1] for part in signature.split(",") if part
            ]
            wanted = [name for name in inspect.signature(x).parameters if name != "self"]
            assert [name for name in names if name != "self"][: len(wanted)] == wanted, path
            assert all("=" in part for part in signature.split(",")[len(wanted) + ("self" in names) :] if part), path


def test_only_the_driver_touches_cupy():
    for path in [*(ROOT / "nkern").rglob("*.py"), *(ROOT / "comm").rglob("*.py"), *(ROOT / "infer").rglob("*.py")]:
        imports = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Import | ast.ImportFrom)]
        assert not any("cupy" in ast.unparse(x) for x in imports) or path.samefile(Path(driver.__file__))


@pytest.mark.parametrize(
    "setup, fix",
    [
        ("sys.modules['cupy'] = None", 'pip install "nkern[cuda13]"'),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "NVIDIA driver"),
    ],
    ids=["no extra", "no GPU"],
)
def test_asking_for_a_gpu_that_is_not_there(setup, fix, cupy):
    source = f"""
        import os, sys
        {setup}
        for call in (nk.ones, nk.asarray, lambda x, placement: nk.ones(x).to(placement)):
            try:
                call([2], placement="cuda")
            except nk.SetupError as error:
                print(error.cause + error.fix)
        print(list(nk.infer.current_environment().devices))
    """
    *messages, devices = script(source).stdout.splitlines()
    assert (len(messages), devices) == (3, "['cpu']")
    assert all(fix in text and ". " not in text for text in messages)


def test_too_little_memory(cupy):
    with pytest.raises(nk.OutOfMemoryError, match=r"could not allocate 1024\.00 GiB: split"):
        nk.ones(2**37, placement="cuda")
    assert float(nk.ones(2, placement="cuda").sum()) == 2
