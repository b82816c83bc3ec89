"""From a job to one rank's plan: boxing, lowering, fusion and buffers. Nothing here runs anything."""

from nkern.infer.errors import ArgumentError

# Each fuses what the one before does, and more.
FUSIONS = ("none", "producers", "parallel")


def check_fusion(fuse: str) -> str:
    """Return `fuse` if it is one of `FUSIONS`."""
    if not isinstance(fuse, str) or fuse not in FUSIONS:
        raise ArgumentError(f"fuse is {fuse!r}.", f"Pass one of {', '.join(map(repr, FUSIONS))}.")
    return fuse
