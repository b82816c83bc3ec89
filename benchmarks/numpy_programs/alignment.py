"""The scores of aligning two sequences, by dynamic programming with Python's `if` and `max`."""

import numpy as np

TINY = {"n": 7}
FULL = {"n": 100}


def setup(n):
    np.random.seed(16)
    return np.random.randint(4, size=n), np.random.randint(4, size=n + 3)


def run(a, b):
    score = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    score[:, 0] = -np.arange(len(a) + 1)
    score[0, :] = -np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            match = 2 if a[i - 1] == b[j - 1] else -1
            score[i, j] = max(score[i - 1, j - 1] + match, score[i - 1, j] - 1, score[i, j - 1] - 1)
    return score
