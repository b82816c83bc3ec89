"""The work that each contender does on a GPU, in the form of `cases`. A call has a `finish` that waits for it."""

from typing import Any

import numpy as np
from cases import Call


def _timed(call: Call, finish: Call, read: Any) -> Call:
    """Only a corner of the result is compared, since the whole is gigabytes."""
    call.result, call.finish = read(call()[:64]), finish  # type: ignore[attr-defined]
    return call


def gpu_rows(contender: str, name: str, rows: int, columns: int, dtype: str) -> Call:
    """The rows repeat a few random ones, which are quick to make and the same for every contender."""
    rng = np.random.default_rng(0)
    few, weight = rng.standard_normal((64, columns), np.float32), rng.standard_normal(columns, np.float32)
    targets = np.arange(rows) % columns
    if contender == "nkern":
        import nkern as nk
        from nkern.codegen.cuda import driver

        x, w, t = (
            nk.asarray(a, kind, placement="cuda") for a, kind in [(few, dtype), (weight, dtype), (targets, None)]
        )
        x = nk.broadcast_to(x, (rows // 64, 64, columns)).reshape(rows, columns) + 0
        ours: dict[str, Call] = {
            "softmax": lambda: nk.nn.softmax(x),
            "layer_norm": lambda: nk.nn.layer_norm(x, w, w),
            "rms_norm": lambda: nk.nn.rms_norm(x, w),
            "cross_entropy": lambda: nk.nn.cross_entropy(x, t, reduction="none"),
        }
        return _timed(ours[name], driver.synchronise, lambda y: y.astype(nk.float32).numpy())
    import torch
    from torch.nn import functional

    x, w = (torch.from_numpy(a).to("cuda", getattr(torch, dtype)) for a in (few, weight))
    x, t = x.repeat(rows // 64, 1), torch.from_numpy(targets).cuda()
    theirs: dict[str, Any] = {
        "softmax": lambda x: torch.softmax(x, -1),
        "layer_norm": lambda x: functional.layer_norm(x, (columns,), w, w),
        "rms_norm": lambda x: functional.rms_norm(x, (columns,), w, 1e-6),
        "cross_entropy": lambda x: functional.cross_entropy(x, t, reduction="none"),
    }
    torch.compiler.reset()
    function = torch.compile(theirs[name], dynamic=False) if contender == "torch.compile" else theirs[name]
    return _timed(lambda: function(x), torch.cuda.synchronize, lambda y: y.float().cpu().numpy())


def gpu_launch(contender: str) -> Call:
    """An addition so small that its time is the launch's."""
    import cupy

    x = cupy.asarray(np.ones(64, np.float32))
    finish = cupy.cuda.get_current_stream().synchronize
    if contender == "CuPy":
        return _timed(lambda: x + x, finish, lambda y: y.get())
    import nkern as nk

    tensor = nk.asarray(x)
    return _timed(lambda: tensor + tensor, finish, lambda y: y.numpy())
