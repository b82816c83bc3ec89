"""What `Tensor`'s methods do beyond one call: indexing, views, writes, and reading values out."""
