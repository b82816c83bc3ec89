"""Deals the tests that are marked `ranks` among the numbers of ranks, so that the quick run makes each only once."""

import collections

# Three ranks give uneven and empty shards, and four a mesh.
USUAL = (3, 4, 3, 2)


def counts_of(item):
    """Return the numbers of ranks that a test's cases take in turn. `ranks(1, 3)` states them."""
    stated = next((marker.args for marker in item.iter_markers("ranks") if marker.args), None)
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # Each rank would compile the same kernels.
    compiles = "compiled" in item.fixturenames or parameters.get("target") == "compiled"
    return stated or ((1,) if compiles and "several" not in item.fixturenames else USUAL)


def dealt_elsewhere(items, size):
    """Return the tests that another number of ranks makes."""
    turns, others = collections.Counter(), []
    for item in items:
        if item.get_closest_marker("ranks"):
            counts, test = counts_of(item), item.nodeid.partition("[")[0]
            if counts[turns[test, counts] % len(counts)] != size:
                others.append(item)
            turns[test, counts] += 1
    return others
