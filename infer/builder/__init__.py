"""The public job builder: names, queries, training and stored structure, over the graph that `jit` fills."""
