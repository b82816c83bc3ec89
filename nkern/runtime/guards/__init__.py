"""Finds what a traced function reads and writes besides its arguments, checks the reads, and repeats the writes.

`observer` follows the user's bytecode as it is traced, by way of `events` and `frames`, and fills in `sources`.
`guard` compiles those into one check for each call, `effects` repeats the writes, and `versions` keeps the programs.
"""
