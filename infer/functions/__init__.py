"""The job: a graph of primitives on whole tensors, and the NumPy-style functions that add to it."""
