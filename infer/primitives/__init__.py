"""A class for each primitive, with its attributes, its factors and its lowering."""
