"""What `Tensor`'s methods and NumPy's protocols do beyond one call: indexing, views, writes, and reading values out."""
