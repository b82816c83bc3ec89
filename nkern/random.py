"""Random numbers from explicit keys. A key gives the same bits on any layout, rank count and device, eager or jit.

Using a key twice gives related numbers, so make a new one for each draw with `split` or `fold_in`.
"""

from nkern.api.namespaces import attach
from nkern.api.random import bernoulli, fold_in, integers, key, normal, permutation, split, uniform
from nkern.infer.functions.random_keys import Key

attach(globals(), "random", Key, bernoulli, fold_in, integers, key, normal, permutation, split, uniform)
