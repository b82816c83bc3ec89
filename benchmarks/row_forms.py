"""Each library's best ways to write each row and column kernel. Parameters name the operands that `row_cases` makes.

A kernel's entry is one function or a list of them. `out` and `spare` are arrays of the shape of `x`, to write to.
"""

import math
from typing import Any

Forms = dict[str, Any]

# The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def _shared(xp: Any, nn: Any, grad: Any) -> Forms:
    """What nkern and JAX write alike. Softmax's gradients start from its result, as torch's do."""

    def pulled(f: Any, g: Any, *xs: Any) -> Any:
        return tuple(grad(lambda *xs: xp.sum(f(*xs) * g), tuple(range(len(xs))))(*xs))

    def gate(x: Any, u: Any) -> Any:
        return nn.silu(x) * u

    def standardised(x: Any) -> Any:
        return (x - xp.mean(x, axis=0)) / xp.sqrt(xp.var(x, axis=0) + 1e-5)

    return {
        "softmax": lambda x: nn.softmax(x),
        "log_softmax": lambda x: nn.log_softmax(x),
        "layer_norm": lambda x, w, b: nn.layer_norm(x, w, b),
        "rms_norm": lambda x, w: nn.rms_norm(x, w),
        "gelu": lambda x: nn.gelu(x, "none"),
        "gelu_tanh": lambda x: nn.gelu(x, "tanh"),
        "silu_gate": gate,
        "cross_entropy": lambda x, t: nn.cross_entropy(x, t, reduction="none"),
        "column_sum": lambda x: xp.sum(x, axis=0),
        "column_softmax": lambda x: nn.softmax(x, axis=0),
        "column_norm": standardised,
        "expression": lambda x, u: 2 * x * u + xp.sqrt(x * x + u * u) - x,
        "softmax_backward": lambda p, g: p * (g - xp.sum(p * g, axis=-1, keepdims=True)),
        "log_softmax_backward": lambda logp, g: g - xp.exp(logp) * xp.sum(g, axis=-1, keepdims=True),
        "layer_norm_backward": lambda x, w, b, g: pulled(nn.layer_norm, g, x, w, b),
        "rms_norm_backward": lambda x, w, g: pulled(nn.rms_norm, g, x, w),
        "gelu_backward": lambda x, g: pulled(lambda x: nn.gelu(x, "none"), g, x),
        "gelu_tanh_backward": lambda x, g: pulled(lambda x: nn.gelu(x, "tanh"), g, x),
        "silu_gate_backward": lambda x, u, g: pulled(gate, g, x, u),
        "cross_entropy_backward": lambda x, t, h: pulled(lambda x: nn.cross_entropy(x, t, reduction="none"), h, x),
        "column_softmax_backward": lambda columnp, g: columnp * (g - xp.sum(columnp * g, axis=0)),
    }


def _from_saved(xp: Any) -> Forms:
    """Gradients from the statistics that a forward pass saves, for the peers that compile."""

    def norm(n: Any, w: Any, g: Any, scale: Any, is_centred: bool) -> Any:
        d = g * w
        inner = d - n * xp.mean(d * n, axis=-1, keepdims=True)
        if is_centred:
            return scale * (inner - xp.mean(d, axis=-1, keepdims=True)), xp.sum(g * n, axis=0), xp.sum(g, axis=0)
        return scale * inner, xp.sum(g * n, axis=0)

    return {
        "layer_norm_backward": lambda x, w, g, mean, rstd: norm((x - mean) * rstd, w, g, rstd, True),
        "rms_norm_backward": lambda x, w, g, rrms: norm(x * rrms, w, g, rrms, False),
        "cross_entropy_backward": lambda x, t, h, lse, classes: (
            (xp.exp(x - lse) - xp.where(classes == t[:, None], 1.0, 0.0)) * h[:, None]
        ),
    }


def ours() -> Forms:
    import nkern as nk

    return _shared(nk, nk.nn, nk.grad)


def our_kernels() -> Forms:
    """Those that have a function of their own on plain arrays. The rest of `ours` go through `fuse`."""
    from nkern import kernels

    return {
        "softmax": lambda x: kernels.softmax(x),
        "log_softmax": lambda x: kernels.log_softmax(x),
        "layer_norm": lambda x, w, b: kernels.layer_norm(x, w, b),
        "rms_norm": lambda x, w: kernels.rms_norm(x, w),
        "gelu": lambda x: kernels.gelu(x),
        "gelu_tanh": lambda x: kernels.gelu(x, "tanh"),
        "cross_entropy": lambda x, t: kernels.cross_entropy(x, t, reduction="none"),
        "column_softmax": lambda x: kernels.softmax(x, 0),
        "softmax_backward": lambda g, p: kernels.softmax_backward(g, p),
        "log_softmax_backward": lambda g, logp: kernels.log_softmax_backward(g, logp),
        "layer_norm_backward": lambda g, x, w, b: kernels.layer_norm_backward(g, x, w, b),
        "rms_norm_backward": lambda g, x, w: kernels.rms_norm_backward(g, x, w),
        "gelu_backward": lambda g, x: kernels.gelu_backward(g, x),
        "gelu_tanh_backward": lambda g, x: kernels.gelu_backward(g, x, "tanh"),
        "cross_entropy_backward": lambda h, x, t: kernels.cross_entropy_backward(h, x, t, reduction="none"),
        "column_softmax_backward": lambda g, columnp: kernels.softmax_backward(g, columnp, 0),
    }


def in_jax() -> Forms:
    import jax
    from jax import numpy as jnp

    class Functions:
        softmax, log_softmax, silu = jax.nn.softmax, jax.nn.log_softmax, jax.nn.silu

        def gelu(x: Any, form: str) -> Any:
            return jax.nn.gelu(x, form == "tanh")

        def layer_norm(x: Any, w: Any, b: Any) -> Any:
            return jax.nn.standardize(x, epsilon=1e-5) * w + b

        def rms_norm(x: Any, w: Any) -> Any:
            return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w

        def cross_entropy(x: Any, t: Any, reduction: str) -> Any:
            return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, t[:, None], -1)[:, 0]

    forms = _shared(jnp, Functions, jax.grad)
    return forms | {name: [forms[name], form] for name, form in _from_saved(jnp).items()}


def in_torch_compile() -> Forms:
    import torch
    from torch.nn import functional as f

    aten = torch.ops.aten
    return {
        "softmax": lambda x: torch.softmax(x, -1),
        "log_softmax": lambda x: torch.log_softmax(x, -1),
        "layer_norm": lambda x, w, b: torch.layer_norm(x, w.shape, w, b),
        "rms_norm": lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6),
        "gelu": lambda x: f.gelu(x),
        "gelu_tanh": lambda x: f.gelu(x, approximate="tanh"),
        "silu_gate": lambda x, u: f.silu(x).mul_(u),
        "cross_entropy": lambda x, t: f.cross_entropy(x, t, reduction="none"),
        "column_sum": lambda x: x.sum(0),
        "column_softmax": lambda x: torch.softmax(x, 0),
        "column_norm": lambda x: torch.batch_norm(x, None, None, None, None, True, 0.0, 1e-5, False),
        "expression": lambda x, u: (x * x).addcmul_(u, u).sqrt_().addcmul_(x, u, value=2).sub_(x),
        "softmax_backward": lambda p, g: torch._softmax_backward_data(g, p, -1, p.dtype),
        "log_softmax_backward": lambda logp, g: torch._log_softmax_backward_data(g, logp, -1, g.dtype),
        "layer_norm_backward": lambda x, w, b, g, mean, rstd: aten.native_layer_norm_backward.default(
            g, x, w.shape, mean, rstd, w, b, [True] * 3
        ),
        "rms_norm_backward": _from_saved(torch)["rms_norm_backward"],
        "gelu_backward": lambda x, g: aten.gelu_backward.default(g, x),
        "gelu_tanh_backward": lambda x, g: aten.gelu_backward.default(g, x, approximate="tanh"),
        "silu_gate_backward": lambda x, u, g: (aten.silu_backward.default(g * u, x), f.silu(x).mul_(g)),
        "cross_entropy_backward": _from_saved(torch)["cross_entropy_backward"],
        "column_softmax_backward": lambda columnp, g: torch._softmax_backward_data(g, columnp, 0, g.dtype),
    }


def in_torch() -> Forms:
    import torch
    from torch.nn import functional as f

    aten, softmax_backward = torch.ops.aten, torch._softmax_backward_data

    def rms_norm(x: Any, w: Any, out: Any) -> Any:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(w)).add_(1e-6).rsqrt_()
        return torch.mul(x, scale, out=out).mul_(w)

    def rms_norm_backward(x: Any, w: Any, g: Any, rrms: Any, out: Any, spare: Any) -> Any:
        both, scale = torch.mul(g, x, out=spare), rrms[:, 0]
        pull = (both @ w).mul_(scale).mul_(scale)[:, None]
        return torch.mul(g, w, out=out).addcmul_(x, pull, value=-1 / len(w)).mul_(rrms), scale @ both

    def cross_entropy_backward(logp: Any, t: Any, h: Any, out: Any) -> Any:
        return torch.exp(logp, out=out).mul_(h[:, None]).scatter_add_(1, t[:, None], -h[:, None])

    writing = {
        "softmax": lambda x, out: torch.softmax(x, -1, out=out),
        "log_softmax": lambda x, out: torch.log_softmax(x, -1, out=out),
        "rms_norm": rms_norm,
        "gelu": lambda x, out: f.gelu(x, out=out),
        "gelu_tanh": lambda x, out: f.gelu(x, approximate="tanh", out=out),
        "silu_gate": lambda x, u, out: aten.silu.out(x, out=out).mul_(u),
        "cross_entropy": lambda x, t, out: f.nll_loss(torch.log_softmax(x, -1, out=out), t, reduction="none"),
        "column_sum": lambda x, ones: ones @ x,
        "column_softmax": lambda x, out: torch.softmax(x, 0, out=out),
        "expression": lambda x, u, out: torch.mul(x, x, out=out).addcmul_(u, u).sqrt_().addcmul_(x, u, value=2).sub_(x),
        "softmax_backward": lambda p, g, out: softmax_backward(g, p, -1, g.dtype, grad_input=out),
        "log_softmax_backward": lambda logp, g, out: torch._log_softmax_backward_data(g, logp, -1, g.dtype, out=out),
        "rms_norm_backward": rms_norm_backward,
        "gelu_backward": lambda x, g, out: aten.gelu_backward.grad_input(g, x, grad_input=out),
        "gelu_tanh_backward": lambda x, g, out: aten.gelu_backward.grad_input(g, x, approximate="tanh", grad_input=out),
        "silu_gate_backward": lambda x, u, g, silu, out, spare: (
            aten.silu_backward.grad_input(torch.mul(g, u, out=out), x, grad_input=out),
            torch.mul(g, silu, out=spare),
        ),
        "cross_entropy_backward": cross_entropy_backward,
        "column_softmax_backward": lambda columnp, g, out: softmax_backward(g, columnp, 0, g.dtype, grad_input=out),
    }
    forms = in_torch_compile()
    return forms | {name: [forms[name], form] for name, form in writing.items()}


def in_numpy(np: Any) -> Forms:
    """CuPy runs these too. NumPy has no error function, and so no exact GELU."""

    def softmax(x: Any, out: Any, axis: int) -> Any:
        np.exp(np.subtract(x, x.max(axis, keepdims=True), out=out), out=out)
        out *= 1 / out.sum(axis, keepdims=True)
        return out

    def log_softmax(x: Any, out: Any, spare: Any) -> Any:
        np.exp(np.subtract(x, x.max(-1, keepdims=True), out=out), out=spare)
        out -= np.log(spare.sum(-1, keepdims=True))
        return out

    def scaled(x: Any, w: Any, out: Any, eps: float) -> Any:
        np.multiply(x, (np.einsum("ij,ij->i", x, x) / len(w) + eps)[:, None] ** -0.5, out=out)
        out *= w
        return out

    def layer_norm(x: Any, w: Any, b: Any, out: Any) -> Any:
        return np.add(scaled(np.subtract(x, x.mean(-1, keepdims=True), out=out), w, out, 1e-5), b, out=out)

    def gated(x: Any, negated: Any) -> Any:
        return np.divide(x, np.add(np.exp(negated, out=negated), 1, out=negated), out=negated)

    def gelu_tanh(x: Any, out: Any) -> Any:
        np.multiply(x, x, out=out)
        out *= -CUBIC
        out -= LINEAR
        out *= x
        return gated(x, out)

    def cross_entropy(x: Any, t: Any, out: Any) -> Any:
        picked = np.take_along_axis(np.subtract(x, x.max(-1, keepdims=True), out=out), t[:, None], -1)[:, 0]
        return np.log(np.exp(out, out=out).sum(-1)) - picked

    def column_norm(x: Any, out: Any) -> Any:
        np.subtract(x, x.mean(0), out=out)
        out *= (np.einsum("ij,ij->j", out, out) / len(x) + 1e-5) ** -0.5
        return out

    def expression(x: Any, u: Any, out: Any, spare: Any) -> Any:
        np.sqrt(np.add(np.multiply(x, x, out=out), np.multiply(u, u, out=spare), out=out), out=out)
        out += np.multiply(np.multiply(x, u, out=spare), 2, out=spare)
        out -= x
        return out

    def softmax_backward(p: Any, g: Any, out: Any, total: Any) -> Any:
        return np.multiply(np.subtract(g, total, out=out), p, out=out)

    def log_softmax_backward(logp: Any, g: Any, out: Any) -> Any:
        return np.subtract(g, np.multiply(np.exp(logp, out=out), g.sum(-1, keepdims=True), out=out), out=out)

    def cross_entropy_backward(logp: Any, t: Any, h: Any, out: Any) -> Any:
        np.exp(logp, out=out)[np.arange(len(t)), t] -= 1
        return np.multiply(out, h[:, None], out=out)

    def gated_backward(x: Any, g: Any, s: Any, slope: Any) -> Any:
        return (1 + (1 - s) * x * slope) * s * g

    def silu_gate_backward(x: Any, u: Any, g: Any, silu: Any, out: Any, spare: Any) -> Any:
        s = gated(1, np.negative(x, out=spare))
        return np.multiply(((1 - s) * silu + s) * g, u, out=out), np.multiply(g, silu, out=spare)

    return _from_saved(np) | {
        "softmax": lambda x, out: softmax(x, out, -1),
        "log_softmax": log_softmax,
        "layer_norm": layer_norm,
        "rms_norm": lambda x, w, out: scaled(x, w, out, 1e-6),
        "gelu_tanh": gelu_tanh,
        "silu_gate": lambda x, u, out: np.multiply(gated(x, np.negative(x, out=out)), u, out=out),
        "cross_entropy": cross_entropy,
        "column_sum": [lambda x: x.sum(0), lambda x, ones: ones @ x],
        "column_softmax": lambda x, out: softmax(x, out, 0),
        "column_norm": column_norm,
        "expression": expression,
        "softmax_backward": lambda p, g, out: softmax_backward(p, g, out, np.einsum("ij,ij->i", p, g)[:, None]),
        "log_softmax_backward": log_softmax_backward,
        "gelu_tanh_backward": lambda x, g: gated_backward(
            x, g, gated(1, (-CUBIC * x * x - LINEAR) * x), 3 * CUBIC * x * x + LINEAR
        ),
        "silu_gate_backward": silu_gate_backward,
        "cross_entropy_backward": cross_entropy_backward,
        "column_softmax_backward": lambda columnp, g, out: softmax_backward(
            columnp, g, out, np.einsum("ij,ij->j", columnp, g)
        ),
    }


def in_numexpr() -> Forms:
    """Only the elementwise kernels suit it. A constant in its text would be float64, so those are passed."""
    import numexpr
    import numpy as np

    def built(text: str, *names: str) -> Any:
        program = numexpr.NumExpr(text, [(name, float) for name in names])
        return lambda *xs, out: program(*xs, out=out, order="K", casting="same_kind", ex_uses_vml=False)

    linear, cubic = np.float32(-LINEAR), np.float32(-CUBIC)
    gelu = built("x / (1 + exp(x * (a + b * x * x)))", *"xab")
    gate, expression = built("x * u / (1 + exp(-x))", *"xu"), built("2 * x * u + sqrt(x * x + u * u) - x", *"xu")
    return {
        "gelu_tanh": lambda x, out: gelu(x, linear, cubic, out=out),
        "silu_gate": lambda x, u, out: gate(x, u, out=out),
        "expression": lambda x, u, out: expression(x, u, out=out),
    }
