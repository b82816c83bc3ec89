"""Files of tensors on "cuda", which pass through the host."""

import numpy as np
import pytest
from layouts import assert_matches, quarters
from safetensors.numpy import load_file

import nkern as nk
from nkern.io.checkpoints import load, save
from nkern.io.npy import load_npy, save_npy
from nkern.io.safetensors import save_safetensors

pytestmark = pytest.mark.cuda


def test_each_format(cupy, folder, once, rng):
    array, gpus = quarters(rng, (5, 3), "float32"), nk.Placement("cuda")
    once(np.save, folder / "x.npy", np.asfortranarray(array))
    x = load_npy(folder / "x.npy", placement=gpus, sbp=nk.S(1))
    assert isinstance(x.local(), cupy.ndarray)
    save_npy(folder / "y.npy", x.T)
    assert_matches(np.load(folder / "y.npy"), array.T, 0)
    save_safetensors(folder / "m", {"x": x, "array": cupy.asarray(array)})
    for found in load_file(folder / "m").values():
        assert_matches(found, array, 0)
    save(folder / "c", [x, x.to("cpu")])
    for found, device in zip(load(folder / "c", [x.to("cpu"), x]), ["cpu", "cuda"], strict=True):
        assert found.placement.device == device
        assert_matches(found, array, 0)
