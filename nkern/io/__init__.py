"""Tensors in files, of which each rank reads and writes only its own part."""
