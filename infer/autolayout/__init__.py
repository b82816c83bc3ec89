"""Chooses the layouts of a whole job, by an integer program over the cost model."""
