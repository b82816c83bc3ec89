"""Eager calls with no plan. NumPy evaluates them on the memory of host tensors that every rank holds whole.

A plan is made for one set of shapes and positions, so a loop over rows would pay for a new one at each step. Each
function here returns None for a call that it does not take, including any that NumPy refuses. The caller then plans
it, which also raises any error.

The two ways give different fingerprints, and may round differently. So which is taken depends only on what all ranks
know, and never on how often a call has been made.
"""
