"""Imports start nothing. `make lint` checks which way they point."""

from launch import script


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
