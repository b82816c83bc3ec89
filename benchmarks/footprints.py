"""Run under mpiexec, this measures one thing in a fresh process, and prints the largest of the ranks' figures."""

import json
import logging
import logging.handlers
import os
import statistics
import sys
import time
from typing import Any

import numpy as np
from cases import example
from resident import resident

import nkern as nk


def whole_example(name: str, *options: str) -> list[float]:
    """The peak bytes of an example's run, and the median seconds of its steps."""
    module, times = example(name), []
    step = module.step

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = step(*arguments)
        times.append(time.perf_counter() - start)
        return result

    module.step, sys.argv[1:] = timed, options
    module.main()
    return [resident(), statistics.median(times)]


def heat_shards(size: str) -> list[float]:
    """The shards that the heat step holds, with its two grids: by its plan, and by the process's growth."""
    heat = example("heat")

    def grids(size: int) -> list[nk.Tensor]:
        return [nk.full((size, size), x, placement=heat.mesh(), sbp=(nk.S(0), nk.S(1))) for x in (1.0, 0.0)]

    # This loads the compiler and the transports.
    heat.step(*grids(500))
    before, (u, new) = resident("VmRSS"), grids(int(size))
    for _ in range(4):
        heat.step(u, new)
        u, new = new, u
    return [held / u.local().nbytes for held in (heat.step.explain(u, new).peak_memory, resident() - before)]


def first_pca() -> list[float]:
    """The seconds that a PCA of a split tensor spends compiling, the kernels that it compiles, and its whole time."""
    os.environ["SCIPY_ARRAY_API"] = "1"
    import sklearn
    from sklearn.decomposition import PCA

    log, handler = logging.getLogger("nkern"), logging.handlers.BufferingHandler(sys.maxsize)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    data = np.random.default_rng(0).standard_normal((100_000, 50)) * np.arange(1, 51)
    # The first compile imports it, so the log counts that.
    assert "numba" not in sys.modules
    sklearn.set_config(array_api_dispatch=True)
    x, start = nk.asarray(data, sbp=nk.S(0)), time.perf_counter()
    ours = PCA(5).fit_transform(x).numpy()
    elapsed = time.perf_counter() - start
    np.testing.assert_allclose(ours, PCA(5).fit_transform(data), atol=1e-6)
    compiles: list[Any] = [record.args for record in handler.buffer if record.msg.startswith("Compiled")]
    assert compiles or "numba" not in sys.modules, "the log has missed a compile"
    return [sum(seconds for _, seconds in compiles), len(compiles), elapsed]


if __name__ == "__main__":
    measure: Any = {f.__name__: f for f in (whole_example, heat_shards, first_pca)}[sys.argv[1]]
    largest = nk.comm.world().all_reduce(np.array(measure(*sys.argv[2:]), float), "max")
    if nk.rank() == 0:
        print(json.dumps(largest.tolist()))
