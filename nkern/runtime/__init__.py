"""Tensors, and everything that happens between a call and its result: tracing, caches, memory and threads."""
