"""The example that imports the kernels into code of its own."""

import re

from launch import ROOT, run

# Importing mpi4py then raises.
WITHOUT_MPI = "import runpy, sys; sys.modules['mpi4py'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


def test_it_agrees_with_numpy_and_finds_the_centres_without_mpi():
    printed = run(["-c", WITHOUT_MPI, ROOT / "examples/import_kernels.py"], timeout=120).stdout
    start, batch, online = map(float, re.findall(r"([\d.]+) from the truth", printed))
    assert start > 0.8 and batch < 0.2 and online < 0.2
    assert printed.count("the same as NumPy") == 2
