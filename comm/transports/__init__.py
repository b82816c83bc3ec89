"""The ways in which agreed data moves. Each is a `transfer.Transport`, and `selection` chooses among them."""
