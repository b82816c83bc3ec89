"""The NumPy back end, which needs no compiler."""
