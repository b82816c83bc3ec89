"""What the loops and branches mean, in Python's own statements on NumPy's arrays."""

import copy
import types

import numpy as np


def plain_fori_loop(lower, upper, body, carry):
    carry = copy.deepcopy(carry)
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def plain_while_loop(condition, body, carry):
    carry = copy.deepcopy(carry)
    while condition(carry):
        carry = body(carry)
    return carry


def plain_cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*copy.deepcopy(operands))


PLAIN = types.SimpleNamespace(
    fori_loop=plain_fori_loop, while_loop=plain_while_loop, cond=plain_cond, tanh=np.tanh, ones_like=np.ones_like
)
