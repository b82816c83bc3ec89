"""Tensors, and all that happens between a call and its result.

A call enters by `dispatch`, or by `jit`, and has one of `keys`. The first with that key goes through `tracing` and
`compiling`, and `caching` keeps its program. `running` runs that, until `native_hook` gives the call a shortcut.
"""
