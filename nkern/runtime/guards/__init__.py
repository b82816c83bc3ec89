"""Finds what a traced function reads and writes besides its arguments, checks the reads, and repeats the writes.

`observer` traces it, and has a `follower` for each frame of the user's code, by way of `events` and `frames`. The
handlers in `instructions` note `accesses` and `calls`, as `sources`. `guard` compiles those into one check for each
call, `effects` repeats the writes, and `versions` keeps the programs. `counters` refuses a loop that would miss
a count.
"""
