"""A change to what a function did not read has it traced no more often."""

import pytest
from captured import Script

# A program, what is done between its calls, and how many traces it may take.
UNREAD = {
    "growing list": ("box.k, box.losses = 2, []\ndef f(x): return x * box.k", "box.losses.append(1)", 1),
    "another item": ("d = {'k': 1, 'step': 0}\ndef f(x): return x * d['k']", "d['step'] += 1; d[d['step']] = 0", 1),
    "branch not taken": ("def f(x): return x if flag else x * n", "n += 1", 1),
    "counters": (
        "box.n, d, c = 0, {}, collections.Counter()\n"
        "def f(x):\n global n\n n += 1\n box.n = box.n + x.shape[0]\n d['a'] = d.get('a', 0) + 1\n c['a'] += 1\n"
        " return x",
        "n += 1; box.n = 0",
        1,
    ),
    "log": ("log = []\ndef f(x):\n log.append(x.shape)\n return -x", "log.append(0)", 1),
    "logging": (
        "log, xs = logging.getLogger('script'), [0]\n"
        "def f(x):\n print(f'{n}', len(xs), A)\n log.info('%d %s', n + 1, xs)\n logging.debug(xs[-1])\n return -x",
        "n += 1; xs.append(n); A += 1",
        1,
    ),
    "lru_cache": ("g = functools.lru_cache(lambda k: np.arange(k))\ndef f(x): return x * g(3)", "n += 1; g(n)", 1),
    "memo": (
        "memo = {}\ndef g(k):\n if k not in memo: memo[k] = np.arange(k)\n return memo[k]\n"
        "def f(x): return x * g(3) + memo.setdefault('a', 2)",
        "n += 1; g(n)",
        2,
    ),
    "lazy attribute": (
        "box.m = None\ndef f(x):\n if box.m is None: box.m = np.ones(3) * 2\n return x * box.m",
        "box.m += 1",
        2,
    ),
    "cached_property": (
        "class C:\n k = functools.cached_property(lambda self: 2)\nc = C()\ndef f(x): return x * c.k",
        "",
        2,
    ),
    "lazy import": ("def f(x):\n import colorsys\n from math import pi\n return x * colorsys.ONE_THIRD * pi", "", 1),
    "printed count": (
        "xs, c = [], itertools.count()\ndef f(x):\n xs.append(1); next(c); print(len(xs))\n return -x",
        "",
        1,
    ),
    "memos of other shapes": (
        "a, b, c = {}, {}, {}\n"
        "def g(k):\n if k in a: return a[k]\n a[k] = v = k / 2\n return v\n"
        "def h(k):\n try: return b[k]\n except KeyError:\n  b[k] = [k]\n  return b[k]\n"
        "def f(x):\n v = c.get(3)\n if v is None: v = c[3] = A * 0 + 1\n return x * g(3) * h(3)[0] * v",
        "n += 1; g(n); h(n)",
        2,
    ),
    "NumPy's function": ("def f(x): return np.dot(x, A) + np.add(A, x) * np.float32(lr)", "A += 1; lr += 1", 2),
    "own cells": ("def f(x): return sum([(lambda: x * i)() for i in range(2)])", "", 1),
    "message": (
        "def log(*parts): print('rank 0', *parts)\n"
        "def f(x):\n text = f'step {n} at {lr:.2f} of {A}'\n log(text, f'{box.k!r}')\n return -x\nbox.k = 0",
        "n += 1; lr += 1; A += 1; box.k += 1",
        1,
    ),
    "older message": (
        "def f(x):\n text = 'at %d %g' % (n, lr) + '{}'.format(n) + str(lr)\n print(text)\n return -x",
        "n += 1; lr += 1",
        2,
    ),
    "dispatch": ("g = functools.singledispatch(lambda x: -x)\ndef f(x): return g(x)", "", 1),
    "reshaped": ("def f(x): return x * A.reshape(3, 1) + A.ravel()", "A += 1", 1),
    "unpacked": ("t = (0.5, w)\ndef f(x):\n a, b = t\n return x * a + b", "t = (t[0] + 1, -t[1])", 2),
    "passed on": (
        "d = {'k': 2, 'losses': []}\ndef g(x, d): return nk.sum(x * d['k'])\nh = nk.jit(g)\n"
        "def f(x): return nk.grad(g)(x, d) + nk.recompute(g)(x, d) + h(x, d)",
        "d['losses'].append(1)",
        1,
    ),
    "schedule or rate": ("def f(x): return x * (lr(0) if callable(lr) else lr)", "lr *= 0.9", 2),
    "warning once": ("seen = set()\ndef f(x):\n if 1 not in seen: seen.add(1)\n return -x", "", 2),
    "own seed": ("def f(x): return x * np.random.default_rng(0).normal(size=3) + random.Random(1).random()", "", 1),
    "global seed": ("def f(x):\n np.random.seed(0)\n return x * np.random.rand(3)", "", 1),
    "own iterator": ("def f(x): return x * next(iter([2, 3]))", "", 1),
    "alternating": ("def f(x): return x if flag else -x", "flag = not flag", 2),
    "rate": ("def f(x): return x * (1 - lr) / math.sqrt(lr) if lr > 0 else x", "lr *= 0.9", 2),
    "rate in an array": ("def f(x): return x * A[0]", "A[0] += 1", 2),
    "key": ("key = nk.random.key(0)\ndef f(x): return nk.random.normal(key, 3)", "key = nk.random.fold_in(key, 1)", 2),
    "array": ("def f(x): return x * A + A.T * x + x[:2] @ A[1:]", "A += 1; A = A + 1", 1),
    "weights": ("p = {'w': [-w]}\ndef f(x): return x * w + p['w'][0]", "w = w - 1; p = {'w': [w * 2]}", 1),
    "model": ("box.w = w\ndef f(x): return x * box.w", "old, box = box, Box(); box.w = old.w + 1", 1),
}


@pytest.mark.parametrize("case", UNREAD)
def test_it_is_traced_no_more_than_it_must_be(case):
    text, between, most = UNREAD[case]
    script = Script(text)
    for _ in range(5):
        script.check(1)
        script.run(between)
    assert len(script.traces) == most
