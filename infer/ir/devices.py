"""What each kind of device can do, so that lowering need not know which back end runs it."""

from typing import NamedTuple


class Abilities(NamedTuple):
    """What a device's back end offers.

    Attributes:
        has_attention_kernel: whether attention is one kernel. Otherwise it is lowered to tiles of matmuls.
        has_integer_matmul: whether its matmul takes integers and bools. Otherwise they are multiplied and summed.
        scans_in_order: whether a scan takes one element after another, rather than as a tree of partial totals.
    """

    has_attention_kernel: bool
    has_integer_matmul: bool
    scans_in_order: bool


ABILITIES = {
    "cpu": Abilities(has_attention_kernel=True, has_integer_matmul=True, scans_in_order=True),
    "cuda": Abilities(has_attention_kernel=False, has_integer_matmul=False, scans_in_order=False),
}
