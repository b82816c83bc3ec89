"""A class for each primitive, with its attributes, factors, gradient, cost and lowering."""
