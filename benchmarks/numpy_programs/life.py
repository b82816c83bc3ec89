"""Conway's game on a board of bytes with a dead border."""

import numpy as np

TINY = {"n": 16, "steps": 5}
FULL = {"n": 1000, "steps": 50}


def setup(n, steps):
    np.random.seed(3)
    return np.random.randint(0, 2, (n, n + 1)).astype(np.uint8), steps


def run(board, steps):
    rows, columns = board.shape
    for _ in range(steps):
        padded = np.pad(board, 1)
        count = sum(padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)) - board
        board = ((count == 3) | ((board == 1) & (count == 2))).astype(np.uint8)
    return board
