"""Imports point one way, and start nothing."""

import ast

import pytest
from launch import ROOT, script

LAYERS = ["nkern.infer", "nkern.codegen", "nkern.comm", "nkern.runtime", "nkern"]
HOMES = {"mpi4py": "nkern.comm", "numba": "nkern.codegen", "llvmlite": "nkern.codegen"}


def layer(module):
    return next(index for index, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "folder, own", [("infer", 0), ("nkern/codegen", 1), ("comm", 2), ("nkern/runtime", 3), ("nkern/nn", 4)]
)
def test_imports_point_one_way(folder, own):
    for path in (ROOT / folder).rglob("*.py"):
        for module in imports(path):
            top = module.split(".")[0]
            assert top != "nkern" or layer(module) <= own, f"{path} imports {module}"
            assert HOMES.get(top, LAYERS[own]) == LAYERS[own], f"{path} imports {module}"


def test_importing_and_planning_start_neither_mpi_nor_a_compiler():
    result = script(
        """
        import sys
        heavy = lambda: sorted({"mpi4py", "numba", "llvmlite", "ml_dtypes"} & sys.modules.keys())
        spec = nk.infer.TensorSpec.create((4096, 4096), nk.float32, nk.Placement("cpu", range(8)), nk.S(1))
        print(len(nk.jit(nk.nn.softmax).explain(spec).collectives), heavy())
        """
    )
    assert result.stdout == "2 []\n"


def test_kernels_start_no_mpi_under_a_launcher():
    source = "import sys; nk.kernels.fuse(lambda x: x + nk.ones(2) + nk.asarray([1, 2]))(np.ones(2))\n"
    assert script(source + "print('mpi4py' in sys.modules, end='')", 2).stdout == "FalseFalse"


def test_any_public_module_may_be_the_first():
    """The modules of the runtime import each other, so the order matters."""
    script(
        """
        import importlib, os, pkgutil
        for name in [x.name for x in pkgutil.iter_modules(nk.__path__) if x.name != "__main__"]:
            if not (child := os.fork()):
                importlib.import_module(f"nkern.{name}")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, name
        """
    )
