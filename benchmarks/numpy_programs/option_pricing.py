"""The price of an Asian option by Monte Carlo, with new random numbers at each step."""

import numpy as np

TINY = {"paths": 101, "steps": 5}
FULL = {"paths": 100_000, "steps": 30}


def setup(paths, steps):
    return 100.0, 105.0, 0.03, 0.2, paths, steps


def run(spot, strike, rate, volatility, paths, steps):
    np.random.seed(6)
    dt = 1 / steps
    prices = np.empty((steps + 1, paths))
    prices[0] = spot
    for t in range(1, steps + 1):
        noise = np.random.standard_normal(paths)
        prices[t] = prices[t - 1] * np.exp((rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * noise)
    payoff = np.exp(-rate) * np.maximum(prices[1:].mean(axis=0) - strike, 0)
    return payoff.mean(), payoff.std(ddof=1) / np.sqrt(paths), np.percentile(prices[-1], [5, 50, 95])
