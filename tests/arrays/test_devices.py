"""Arrays on any device, as far as that needs no GPU."""

import numpy as np
import pytest
from launch import script

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray


def alike(x):
    return DeviceArray(None, memory.address(x), x.shape, x.strides, x.dtype)


@pytest.mark.parametrize(
    "key",
    [np.s_[...], np.s_[1:3], np.s_[:, 2:], np.s_[1:, :2, ...], np.s_[-2:, 1:9, 2:3], np.s_[1::2, ::-2]],
)
@pytest.mark.parametrize("x", [np.zeros((4, 5, 6), "f4"), np.zeros((6, 10, 4), "i2").T[::-1, ::2]])
def test_a_block_lies_where_numpys_does(x, key):
    found, expected = alike(x)[key], x[key]
    assert (found.address, found.shape, found.strides) == (memory.address(expected), expected.shape, expected.strides)
    assert found.flags.c_contiguous == expected.flags.c_contiguous
    assert found.bounds == np.lib.array_utils.byte_bounds(expected)


def test_arrays_overlap_where_their_bounds_do():
    x = np.zeros(10)
    for other in (x[:3], x[3:], x[2:4], x[::-1], x[:0]):
        assert alike(x[:3]).overlaps(alike(other)) == np.may_share_memory(x[:3], other)
    assert not alike(x).overlaps(x)


@pytest.mark.parametrize("module", ["nkern.comm.keyspace", "nkern.runtime.world", "nkern.backends.registry"])
def test_whatever_uses_the_gpu_finds_one_registered_and_loads_nothing(module):
    script(f"""
        import sys
        import {module}
        from nkern.arrays.devices import gpu

        assert gpu().name == "cuda" and gpu().own_stream() is None
        assert not {{"cupy", "numba", "llvmlite"}} & sys.modules.keys()
    """)
