"""The ways in which agreed data moves, and the choice among them."""
