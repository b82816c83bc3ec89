"""Writes the machine code that finds and makes native calls, and states the records that it reads."""
