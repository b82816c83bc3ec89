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
        lines = [f"f{inspect.signature(x)}"] if inspect.isfunction(x) else lines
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
        elif path != "asarray" and not isinstance(x, gpu.ufunc):
            signature = next(
                match[1] for line in theirs[path] if (match := re.fullmatch(r"[\w.]+\((?!\*args)(.*)\)( -> .*)?", line))
            )
            signature = signature.replace(" *,", "")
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


def test_too_little_memory_outside_the_pool(cupy, monkeypatch):
    handle, refusals = cupy.cuda.get_cublas_handle, [1, 2, 3]

    def full():
        if refusals and refusals.pop():
            raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
        return handle()

    monkeypatch.setattr(cupy.cuda, "get_cublas_handle", full)
    x = nk.ones((4, 4), placement="cuda")
    with pytest.raises(nk.OutOfMemoryError, match="could not allocate cuBLAS's handle: free"):
        x @ x
    assert float((x @ x).max()) == 4


@pytest.mark.parametrize(
    "first, gpus",
    [
        ("nk.ones(1, placement='cuda')", [0, 1]),
        ("cupy.cuda.runtime.setDevice(1); nk.ones(1, placement='cuda')", [1, 1]),
        ("nk.asarray(cupy.asarray(np.ones((2, 3))).T)", [0, 0]),
        ("nk.kernels.relu(cupy.asarray(np.ones(3)))", [0, 0]),
    ],
    ids=["local rank", "made current", "array", "kernel"],
)
def test_a_process_keeps_its_first_gpu(first, gpus, cupy):
    import gpu

    if cupy is not gpu.STAND_IN:
        pytest.skip("only the stand-in notes which GPUs were used")
    source = f"""
        import sys, threading
        sys.path.insert(0, {str(ROOT / "tests/support")!r})
        import gpu, gpu_runtime, numpy as np, nkern as nk
        cupy, rank = gpu.start(), nk.rank()
        {first}
        x = nk.ones(3, placement="cuda")

        def update():
            y = x[:]
            y += 1
            results.append(float(y.sum()))

        results = []
        update()
        (thread := threading.Thread(target=update)).start()
        thread.join()
        assert (results, gpu_runtime.used) == ([6, 6], {{{gpus}[rank]}}), gpu_runtime.used
        cupy.cuda.runtime.setDevice(1 - {gpus}[rank])
        try:
            nk.asarray(cupy.asarray(np.ones(3)))
        except nk.PlacementError as error:
            print(error)
    """
    assert script(source, 2).stdout.count("but this process is using GPU") == 2
