"""Stars under softened gravity, by velocity Verlet, with the kinetic energy at each step."""

import numpy as np

TINY = {"n": 13, "steps": 4}
FULL = {"n": 400, "steps": 10}


def setup(n, steps):
    np.random.seed(4)
    mass = np.random.uniform(0.5, 1.5, n) / n
    position = np.random.randn(n, 3)
    velocity = 0.3 * np.random.randn(n, 3)
    velocity -= np.average(velocity, axis=0, weights=mass)
    return position, velocity, mass, 0.01, steps


def acceleration(position, mass):
    d = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    r2 = np.sum(d**2, axis=-1) + 0.01
    pull = mass / (r2 * np.sqrt(r2))
    return np.sum(pull[:, :, None] * d, axis=1)


def run(position, velocity, mass, dt, steps):
    energy = np.zeros(steps)
    a = acceleration(position, mass)
    for t in range(steps):
        velocity += a * dt / 2
        position += velocity * dt
        a = acceleration(position, mass)
        velocity += a * dt / 2
        energy[t] = 0.5 * np.sum(mass[:, None] * velocity**2)
    return position, velocity, energy
