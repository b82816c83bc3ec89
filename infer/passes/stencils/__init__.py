"""Makes several iterations of a stencil loop in each sweep over its arrays, which is temporal blocking.

`recognition` finds such loops among the `candidates`. `body` plans one iteration on whole tensors, `axes` finds how its
kernels depend on each other along an axis, and `blocking` chooses the axes and the depth. All of that is the same on
every rank. `storage`, `halos` and `scheduling` then write one rank's part.
"""
