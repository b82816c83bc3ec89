"""The graphs that everything else builds and rewrites: on whole tensors, on one rank's shards, and inside a kernel."""
