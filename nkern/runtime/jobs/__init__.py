"""Launches the builder's jobs, and makes a job of a `jit` function."""
