"""Finds the stretches of a graph that repeat, as a Python loop's do, and makes a `Loop` of each.

`listing` numbers the ops so that those of two iterations compare equal, and `repeats` finds where those numbers are
periodic. `stretches` keeps the iterations that also read each other alike, and `rolling` writes the loops. It looks
only at whole tensors, so the ranks roll the same loops.
"""
