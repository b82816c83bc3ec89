"""The scientific examples, against NumPy and SciPy. No size divides evenly over 2, 3 or 4 ranks."""

import importlib
import re
import sys

import numpy as np
import pytest
from launch import ROOT, script
from layouts import long
from scipy import ndimage, sparse
from scipy.cluster import vq
from scipy.sparse import linalg

EXAMPLES = str(ROOT / "examples")
MESHES = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2)}

# Saves each example's data and result, and the largest share of the data on a rank. Then runs each as a command.
PROGRAM = """
    import contextlib, sys
    sys.path.insert(0, {examples!r})
    import conjugate_gradients, heat, kmeans

    data = dict(points=kmeans.blobs(1003, 3, 5), charges=conjugate_gradients.charges(31), plate=heat.plate(131))
    shares = nk.comm.world().all_reduce(np.array([x.local().size / x.size for x in data.values()]), "max")
    saved = dict(shares=shares, block=data["plate"].local().shape, **{{name: x.numpy() for name, x in data.items()}})
    saved["centres"] = kmeans.cluster(data["points"], 5, 4).numpy()
    saved["potential"] = conjugate_gradients.solve(31, 500, 1e-10)[0].numpy()
    saved["heated"] = heat.simulate(data["plate"], 17)[0].numpy()
    if nk.rank() == 0:
        np.savez({folder!r} + "/saved.npz", **saved)

    # Drawing takes longer than all the rest, so it is done once.
    if nk.world_size() != 2:
        heat.draw = lambda frames, path: None
    for example, *sys.argv[1:] in [
        (kmeans, *"--size 1003 --features 3 --clusters 5 --steps 4".split()),
        (conjugate_gradients, *"--size 31 --tolerance 1e-10".split()),
        (heat, *"--size 131 --steps 17 --output".split(), {folder!r} + "/heat.png"),
    ]:
        example.main()
        sys.argv[1:] = ["--steps", "0"]
        with contextlib.suppress(SystemExit):
            example.main()
"""


@pytest.fixture(scope="module", params=[2, *long(1, 3, 4)])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def launched(ranks, folder):
    return script(PROGRAM.format(examples=EXAMPLES, folder=str(folder)), ranks, timeout=120)


@pytest.fixture(scope="module")
def saved(launched, folder):
    with np.load(folder / "saved.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def printed(launched, pattern):
    """Return the numbers in the one line that matches."""
    (found,) = re.finditer(pattern, launched.stdout)
    return list(map(float, found.groups()))


def test_kmeans(saved, launched, example):
    points = saved["points"]
    np.testing.assert_allclose(points, example("kmeans").blobs(1003, 3, 5).numpy(), atol=1e-12)
    centres, _ = vq.kmeans2(points, points[:5], 4, minit="matrix")
    np.testing.assert_allclose(saved["centres"], centres, atol=1e-12)
    spread = np.mean(vq.vq(points, centres)[1] ** 2)
    assert printed(launched, r"distance after 4 steps: (\S+)") == pytest.approx([spread], abs=1e-6)


def test_conjugate_gradients(saved, launched):
    y, x = np.ogrid[0:1:31j, 0:1:31j]
    b = np.exp(-100 * ((y - 0.3) ** 2 + (x - 0.4) ** 2)) - np.exp(-200 * ((y - 0.7) ** 2 + (x - 0.6) ** 2))
    line, b = sparse.diags_array([-900.0, 1800, -900], offsets=[-1, 0, 1], shape=(29, 29)), b[1:-1, 1:-1].ravel()
    matrix, steps = sparse.kronsum(line, line, "csc"), []
    exact = linalg.spsolve(matrix, b)
    np.testing.assert_allclose(saved["potential"], exact.reshape(29, 29), rtol=0, atol=1e-11)
    assert printed(launched, r"potential is from (\S+) to (\S+)") == pytest.approx([exact.min(), exact.max()])
    linalg.cg(matrix, b, rtol=1e-10, callback=steps.append)
    assert printed(launched, r"Converged after (\d+)") == pytest.approx([len(steps)], abs=1)


def test_heat(saved, launched, example, ranks, folder):
    u = saved["plate"].copy()
    np.testing.assert_array_equal(u, example("heat").plate(131).numpy())
    for _ in range(17):
        u[1:-1, 1:-1] += 0.2 * ndimage.laplace(u)[1:-1, 1:-1]
    np.testing.assert_allclose(saved["heated"], u, rtol=0, atol=1e-13)
    assert printed(launched, r"mean is (\S+), the peak (\S+)") == pytest.approx([u.mean(), u.max()], abs=1e-6)
    assert list(saved["block"]) == [-(-131 // parts) for parts in MESHES[ranks]]
    assert ranks != 2 or (folder / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_ranks_share_the_data_and_only_one_speaks(saved, launched, ranks):
    assert saved["shares"].max() < 1 / ranks + 0.03
    assert len(launched.stdout.splitlines()) == 8
    assert launched.stderr.count("error: ") == 3


def test_a_centre_with_no_points_stays(example):
    centres = example("kmeans").step(np.array([[0.0], [2.0]]), np.array([[0.5], [9.0]]))
    assert centres.numpy().tolist() == [[1], [9]]


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("kmeans", "--size 3 --clusters 4", "--size must be at least 4"),
        ("kmeans", "--features 0", "must each be at least 1"),
        ("conjugate_gradients", "--size 2", "--size must be at least 3"),
        ("conjugate_gradients", "--tolerance nan", "between 0 and 1"),
        ("heat", "--size -1", "--size must be at least 3"),
        ("heat", "--output heat.txt", "must end in .png"),
    ],
)
def test_bad_options(name, arguments, message, example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        example(name).main()
    assert message in capsys.readouterr().err
