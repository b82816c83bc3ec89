"""A plan's kernels as text: their row programs, or the code that a back end makes of them."""

from collections.abc import Sequence

from nkern.backends.registry import BACKENDS
from nkern.infer.errors import ArgumentError
from nkern.infer.ir.steps import Kernel

FORMS = {form: backend for backend in reversed(BACKENDS) for form in backend.forms}


def listing(kernels: Sequence[Kernel], form: str) -> str:
    """Return the text of each kernel, under a comment."""
    backend = FORMS[form]
    # A row program is the same on every device.
    has_form = [form == "program" or kernel.device == backend.device for kernel in kernels]
    if kernels and not any(has_form):
        raise ArgumentError(f"these kernels run on {kernels[0].device!r}, so they have no {form}.")
    parts = []
    for number, kernel in enumerate(kernels):
        texts = list(backend.source(kernel, form)) if has_form[number] else []
        about = f"kernel {number}, {kernel.kind}: {', '.join(kernel.ops)}, at {kernel.line}"
        if not texts:
            about += ". It has none."
        # A user's file name must not end the comment.
        escaped = about.encode("unicode_escape").decode()
        parts += [f"{backend.forms[form]} {escaped}", *texts]
    return "\n".join(parts)
