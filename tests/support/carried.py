"""Makes `nkern.kernels` carry NumPy arrays to the GPU, strides and all, so that the CPU's tests run there."""

import numpy as np
import optree

from nkern import kernels
from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray
from nkern.arrays.transfers import to_device, to_host
from nkern.runtime.dispatch import call_on_arrays
from nkern.runtime.jit.fused import Fused


def there(x):
    """Return a CuPy array with the same values and strides."""
    if not isinstance(x, np.ndarray):
        return x
    raw, lead = memory.span(x)
    return to_device(memory.copy(raw)).at(lead, x.shape, x.strides, x.dtype).exported()


def back(x):
    return to_host(DeviceArray.of(x)) if hasattr(x, "device") and not isinstance(x, np.ndarray | np.generic) else x


def to_the_gpu(cupy, monkeypatch):
    run = Fused._run

    def finished(result, out):
        if out is None:
            return optree.tree_map(back, result)
        out[...] = back(result)
        return out

    def call_there(name, function, operands, out, *static):
        return finished(call_on_arrays(name, function, list(map(there, operands)), there(out), *static), out)

    def run_there(self, args, kwargs, out):
        return finished(run(self, *optree.tree_map(there, (args, kwargs, out))), out)

    # Each generated kernel has its own globals.
    for kernel in map(vars(kernels).get, kernels.__all__):
        scope = getattr(kernel, "__globals__", {})
        for name in [name for name, x in scope.items() if x is call_on_arrays]:
            monkeypatch.setitem(scope, name, call_there)
    monkeypatch.setattr(Fused, "_run", run_there)
