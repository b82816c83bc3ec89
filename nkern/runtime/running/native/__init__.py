"""Runs a loop in the native interpreter, with no Python for each iteration."""
