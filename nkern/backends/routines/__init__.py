"""The routines that the `call` primitives name: what NumPy, or on a GPU CuPy, does better than a kernel of ours.

They are written once for both libraries. So `xp` is either module, and an `Array` here may be CuPy's.
"""
