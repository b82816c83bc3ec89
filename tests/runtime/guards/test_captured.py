"""`jit` gives what the plain function would, after what it captures has changed."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import dis
import enum
import functools
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import nkern as nk
from nkern import comm, kernels
from nkern.runtime.guards import frames
from nkern.runtime.guards.texts import Texts

HEADER = """
A = np.array([1.0, 2.0, 3.0])
w = nk.asarray(A * 2)
lr, n, flag = 0.5, 2, True
class Box:
    pass
box = Box()
"""
MODULES = (argparse, collections, contextvars, copy, dataclasses, enum, functools, itertools, logging, math, operator)
NAMES = {x.__name__: x for x in (*MODULES, os, random, threading, types, comm)} | {"np": np, "nk": nk, "comm": comm}


class Script:
    """Runs a user's program, which defines `f(x)`, twice over: once as it is, and once with `f` wrapped."""

    def __init__(self, text, wrap=nk.jit, plain=lambda f: f, x=None):
        self.spaces = [{**NAMES, "__name__": "script"} for _ in range(2)]
        self.x = nk.asarray(np.array([1.0, -2.0, 4.0])) if x is None else x
        self.run(HEADER + text)
        self.traces, inner = [], self.spaces[1]["f"]

        def f(x):
            self.traces.append(None)
            return inner(x)

        self.plain, self.wrapped = plain(self.spaces[0]["f"]), wrap(f)

    def run(self, text):
        for space in self.spaces:
            exec(text, space)

    def check(self, calls=2):
        for _ in range(calls):
            np.testing.assert_allclose(np.asarray(self.wrapped(self.x)), np.asarray(self.plain(self.x)), rtol=1e-12)


# A program, and then statements that each change its result.
CHANGES = {
    "global": ("def f(x): return x * lr", "lr = 2.0", "lr = 3", "lr = -0.0", "lr = w"),
    "cleared cache": ("g = functools.cache(lambda: lr); g()\ndef f(x): return x * g()", "lr = 2.0; g.cache_clear()"),
    "cached tensor": ("g = functools.cache(lambda k: nk.ones(k))\ndef f(x): return x * g(3)", "g(3)[0] = 5"),
    "cached method": (
        "class C:\n @functools.cache\n def g(self, dtype): return np.ones(3, dtype) * lr\n"
        "c = C()\ndef f(x): return x * c.g(dtype=x.dtype)",
        "lr = 2.0; C.g.cache_clear()",
    ),
    "weak keys": ("import weakref; d = weakref.WeakKeyDictionary({box: 1})\ndef f(x): return x * d[box]", "d[box] = 2"),
    "sort key": (
        "xs = [Box(), Box()]; xs[0].k, xs[0].v, xs[1].k, xs[1].v = 1, 2, 3, 4\n"
        "def f(x): return x * min(xs, key=operator.attrgetter('k')).v",
        "xs[0].k = 5",
    ),
    "dotted getter": (
        "box.a = Box(); box.a.k = 1\ndef f(x): return x * operator.attrgetter('a.k')(box)",
        "box.a.k = 2",
    ),
    "dotted name": (
        "box.a = Box(); box.a.k = 1\ndef f(x): return x * functools.reduce(getattr, 'ak', box)",
        "box.a.k = 2",
    ),
    "classes": ("kinds = (int,)\ndef f(x): return x * isinstance(1.0, kinds)", "kinds = (float,)"),
    "event": ("e = threading.Event()\ndef f(x): return x * e.is_set()", "e.set()", "e.clear()"),
    "buffer": (
        "import io; text = 'a'\ndef f(x):\n b = io.StringIO()\n b.write(text)\n return x * len(b.getvalue())",
        "text = 'ab'",
    ),
    "two that become one": (
        "other = Box(); other.k = 1\ndef f(x):\n box.k = 5\n return x * other.k",
        "box.k = 1; other = box",
    ),
    "caught division": (
        "def f(x):\n try: k = 1 / n\n except ZeroDivisionError: k = 7\n return x * k",
        "n = 3",
        "n = 0",
        "n = 4",
    ),
    "built-in": ("def f(x): return abs(x)", "abs = lambda x: -x"),
    "module": ("m = types.ModuleType('m'); m.lr = 1.5\ndef f(x): return x * m.lr", "m.lr = 3.0"),
    "cell": (
        "def make():\n k = 2\n def put(v):\n  nonlocal k\n  k = v\n return (lambda x: x * k), put\nf, put = make()",
        "put(3)",
        "put(4.5)",
    ),
    "default": (
        "def f(x, a=[1.0], *, b=2): return x * a[0] + b",
        "f.__defaults__[0][0] = 3",
        "f.__kwdefaults__['b'] = 5",
    ),
    "class": ("Box.k = 2\ndef f(x): return x * box.k + Box().k", "Box.k = 3", "box.k = 4", "Box.k = 5", "del box.k"),
    "slots": ("class C:\n __slots__ = ('k',)\nc = C(); c.k = 1\ndef f(x): return x * c.k", "c.k = 2"),
    "property": (
        "class C:\n _k = 1\n k = property(lambda self: self._k * lr)\nc = C()\ndef f(x): return x * c.k",
        "c._k = 2",
        "lr = 3",
        "C.k = property(lambda self: 7)",
    ),
    "getattr": (
        "def f(x): return x * getattr(box, 'k' * n, 1) + hasattr(box, 'z')",
        "box.kk = 2",
        "box.z = 0",
        "n = 3",
    ),
    "__getattr__": (
        "class C(dict):\n def __getattr__(self, k): return self[k]\nc = C(k=1)\ndef f(x): return x * c.k",
        "c['k'] = 2",
        "c.k = 3",
    ),
    "dict as attributes": (
        "class C(dict):\n __getattr__ = dict.__getitem__\nc = C(k=1)\ndef f(x): return x * c.k",
        "c['k'] = 2",
    ),
    "dataclass": (
        "C = dataclasses.make_dataclass('C', ['a', 'b']); c = C(1, 2)\n"
        "def f(x): return x * dataclasses.replace(c, a=5).b + dataclasses.asdict(c)['a']",
        "c.b = 3",
        "c.a = 7",
        "c = C(2, 2)",
    ),
    "copy": ("box.k = [1]\ndef f(x): return x * copy.deepcopy(box).k[0] + copy.copy(box).k[0]", "box.k[0] = 2"),
    "argparse": ("o = argparse.Namespace(k=1)\ndef f(x): return x * o.k + vars(o).get('j', 0)", "o.k = 2", "o.j = 1"),
    "namespace": ("o = types.SimpleNamespace(k=1)\ndef f(x): return x * operator.attrgetter('k')(o)", "o.k = 2"),
    "named tuple": (
        "T = collections.namedtuple('T', 'a b'); t = T(w, 2)\ndef f(x): return x * t.a + t[1]",
        "t = T(w + 1, 3)",
    ),
    "items": (
        "d = {'a': [1, {'b': 2}]}\ndef f(x): return x * d['a'][-1]['b']",
        "d['a'][1]['b'] = 3",
        "d['a'].append({'b': 4})",
    ),
    "membership": ("d, s = {}, {1}\ndef f(x): return x * ('a' in d) + (2 in s)", "d['a'] = 1", "s.add(2)", "d.clear()"),
    "growth": (
        "ws = [w]\ndef f(x):\n for v in ws: x = x * v\n return x",
        "ws.append(A)",
        "ws[0] = 2",
        "A[0] = 5",
        "ws.pop()",
    ),
    "views of a dict": (
        "d = {'a': A}\ndef f(x): return x + sum(d.values()) + sum(v * len(k) for k, v in d.items())",
        "A[1] = 0",
        "d['bb'] = 2",
    ),
    "zip": (
        "ws = [A, A + 1]\ndef f(x): return x + sum(map(np.sum, ws)) + sum(a for a, _ in zip(ws, 'ab'))",
        "ws[1][0] = 9",
    ),
    "length": ("xs = []\ndef f(x): return x * len(xs) if xs else -x", "xs.append(1)", "xs.append(1)", "xs.append(1)"),
    "many numbers": ("xs = list(range(99))\ndef f(x): return x * sum(xs)", "xs[50] = 0", "xs.append(3)"),
    "unpacking": (
        "d, t = {'b': 1}, [2]\ndef g(a, b): return a - b\ndef f(x): return x * g(*t, **d)",
        "d['b'] = 5",
        "t[0] = 9",
    ),
    "callable object": (
        "class M:\n k = 1\n def __call__(self, x): return x * self.k\nf = M()",
        "f.k = 2",
        "M.__call__ = lambda self, x: -x",
    ),
    "methods": (
        "class P:\n def g(self, x): return x * self.k\nclass M(P):\n k = 1\n def g(self, x): return super().g(x) + 1\n"
        "m = M(); f = m.g",
        "m.k = 2",
        "P.g = lambda self, x: -x",
    ),
    "partial": (
        "d = {'k': 1}\nf = functools.partial(lambda c, x, *, b: x * c['k'] + b, d, b=A)",
        "d['k'] = 2",
        "A[0] = 7",
    ),
    "helper": (
        "def g(x): return x * lr\ndef f(x): return g(x) + 1",
        "lr = 2",
        "def g(x): return -x",
        "g.__code__ = (lambda x: x * x).__code__",
    ),
    "other module": (
        "m = types.ModuleType('m'); exec('k = 1\\ndef g(x): return x * k', vars(m)); g = m.g\ndef f(x): return g(x)",
        "m.k = 2",
    ),
    "inner jit": ("g = nk.jit(lambda x: x * lr)\ndef f(x): return g(x) + 1", "lr = 3.0", "g = nk.jit(lambda x: -x)"),
    "inner gradient": (
        "class M:\n k = 1.0\n def loss(self, x): return nk.sum(x * x * self.k)\nm = M(); f = nk.grad(m.loss)",
        "m.k = 2.0",
    ),
    "tensor": ("def f(x): return x * w", "w = w - 1", "w += 1", "w = nk.asarray(2)", "w = A"),
    "shape of a tensor": ("def f(x): return x * w.shape[0]", "w = nk.ones(5)"),
    "one tensor twice": ("v = w\ndef f(x): return x * w + v", "v = w + 1", "w = v"),
    "array": ("def f(x): return x * A + A[::-1] * x + nk.asarray(A.T)", "A[0] = 7", "A = A + 1", "A = A[:1]"),
    "array through NumPy": ("def f(x): return x * np.sqrt(A) + A.sum() - A[1] + (-A)", "A[1] = 9", "A = A + 1"),
    "indices": ("i = np.array([0, 1, 1])\ndef f(x): return x[i] + nk.sum(x[i > 0])", "i[0] = 2"),
    "counted ids": ("i = np.array([0, 1])\ndef f(x): return nk.bincount(i)", "i[0] = 3"),
    "mask": ("m = np.array([True, False, True])\ndef f(x): return x[m]", "m[:] = False, True, True"),
    "array returned": ("def f(x): return A", "A[0] = 3"),
    "flag": ("def f(x): return x if flag else -x", "flag = False", "flag = 'yes'", "flag = None"),
    "enum": ("E = enum.Enum('E', 'a b'); e = E.a\ndef f(x): return x if e is E.a else -x", "e = E.b"),
    "text": ("s = 'tanh'\ndef f(x): return getattr(nk, s)(x) + len(f'{s}{n}')", "s = 'exp'", "n = 10", "n = 100"),
    "count": ("def f(x):\n for _ in range(n): x = x * 2\n return x", "n = 3", "n = 4"),
    "shape": ("def f(x): return nk.sum(nk.ones((n, 3)) * x * lr, axis=0)", "n, lr = 3, 1.5", "n, lr = 4, 2.5"),
    "slice": ("def f(x): return x[n : n + 2]", "n = 0", "n = 1", "n = 2", "n = 0"),
    "branch": (
        "def f(x): return x * lr if lr > 1 and isinstance(lr, float) else x",
        "lr = 1.5",
        "lr = 2.5",
        "lr = 0.1",
    ),
    "mathematics": (
        "def f(x): return x * math.sqrt(lr) + np.exp(lr) + max(1, lr) + n**-n",
        "lr = 0.7",
        "lr, n = 2.0, -1",
    ),
    "numbers in a list": ("def f(x): return x * np.array([lr, 1, n])", "lr = 0.7", "lr = 0.9"),
    "key": (
        "key = nk.random.key(0)\ndef f(x): return x + nk.random.normal(key, 3)",
        *["key = nk.random.fold_in(key, 1)"] * 2,
    ),
    "optimizer": (
        "box.o = nk.optim.SGD(0.1)\ndef f(x): return box.o.update([x], box.o.init([x]), [x])[0][0]",
        "box.o = nk.optim.SGD(0.2)",
    ),
    "context variable": ("v = contextvars.ContextVar('v', default=1)\ndef f(x): return x * v.get()", "v.set(2)"),
    "thread local": ("t = threading.local(); t.k = 1\ndef f(x): return x * t.k", "t.k = 2"),
    "generator": ("def g():\n yield lr\n yield n\ndef f(x): return x * sum(g())", "lr = 1.5", "n = 3", "lr = 2.5"),
    "handler": ("def f(x):\n try: return x * box.k\n except AttributeError: return x * lr", "lr = 2.0", "box.k = 3"),
    "match": (
        "d = {'k': 1}\ndef f(x):\n match d:\n  case {'k': k}: return x * k\n return -x",
        "d['k'] = 2",
        "d.clear()",
    ),
    "singleton": ("get = functools.cache(Box); get().k = 1\ndef f(x): return x * get().k", "get().k = 2"),
    "globals()": ("def f(x): return x * globals()['lr'] + eval('n')", "lr = 2.0", "n = 3"),
    "bound built-in": (
        "d = {1: 1}; get = d.get\ndef f(x): return x * get(1) + sum(map(d.get, [2], [0]))",
        "d[1] = 2",
        "d[2] = 3",
    ),
    "formatted key": (
        "d = {'k2': 1, 'k3': 2, 'k4': 3}\ndef g(*parts): return d[''.join(parts)]\n"
        "def f(x): return x * d[f'k{n}'] + g(f'k{box.i}') + len([f'{lr:g}'][0])\nbox.i = 2",
        *("n = 3", "box.i = 3", "lr = 0.25", "n = 4"),
    ),
    "formatted number": (
        "box.k = 1\ndef f(x): return x * float('%d%s' % (n, lr)) + int('{0.k}'.format(box)) + int(str(n) + '0')",
        *("n, lr = 3, 1.5", "n = 4", "lr = 2.5", "box.k = 2"),
    ),
    "set of objects": ("box.k = 1; s = {box}\ndef f(x): return x * sum(b.k for b in s)", "box.k = 2"),
    "order": ("d = collections.OrderedDict(a=1, b=2)\ndef f(x): return x * list(d.values())[0]", "d.move_to_end('a')"),
    "library's property": ("t = threading.Thread(name='a')\ndef f(x): return x * len(t.name)", "t.name = 'bb'"),
    "many names": (
        "".join(f"k{i} = {i}\n" for i in range(300))
        + f"def f(x): return x * ({'+'.join(f'k{i}' for i in range(300))})",
        "k299 = 0",
        "k299 = 5",
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen(case):
    text, *changes = CHANGES[case]
    script = Script(text)
    script.check()
    assert len(script.traces) == 1
    for change in changes:
        script.run(change)
        script.check()


def test_the_environment_is_seen(monkeypatch):
    script = Script("def f(x): return x * float(os.environ.get('SCALE_OF_X', 1))")
    for value in "23":
        script.check()
        monkeypatch.setenv("SCALE_OF_X", value)
    script.check()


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


# A program that changes what it captures, and how many traces it may take.
STORES = {
    "attribute": ("box.w = w\ndef f(x):\n box.w = box.w - lr * x\n return box.w", 1),
    "global": ("def f(x):\n global w\n w = w * x\n return w + 1", 1),
    "swap": ("box.a, box.b = w, -w\ndef f(x):\n box.a, box.b = box.b, box.a\n return x * box.a", 1),
    "tree": ("p = {'w': w}\ndef f(x):\n global p\n p = {k: v + x for k, v in p.items()}\n return p['w']", 1),
    "items": (
        "p = [w, {'b': w + 1}]\ndef f(x):\n p[0] = p[0] + x\n p[1].update(b=p[1]['b'] * 2)\n return p[0] + p[1]['b']",
        1,
    ),
    "object": (
        "S = dataclasses.make_dataclass('S', ['w']); box.s = S(w)\ndef f(x):\n box.s = S(box.s.w + x)\n return box.s.w",
        1,
    ),
    "__setattr__": (
        "class M:\n def __setattr__(self, k, v): object.__setattr__(self, k, v)\nm = M(); m.w = w\n"
        "def f(x):\n m.w = m.w + x\n return m.w",
        1,
    ),
    "total": ("box.t = 0\ndef f(x):\n box.t += nk.sum(x)\n return box.t", 2),
    "step": ("box.t = 0\ndef f(x):\n box.t += 1\n return x * box.t / (1 - 0.9**box.t)", 2),
    "step read first": ("def f(x):\n global n\n y = x * n\n n += 1\n return y", 2),
    "step in a dict": ("d = {}\ndef f(x):\n d['t'] = d.get('t', 0) + 1\n return x * d['t']", 3),
    "step set up": ("box.t = None\ndef f(x):\n if box.t is None: box.t = 1\n else: box.t += 1\n return x * box.t", 3),
    "step in a class": ("Box.t = 0\ndef f(x):\n Box.t += 1\n return x * box.t", 6),
    "step in a module": (
        "m = types.ModuleType('m'); exec('t = 0\\ndef g(): return t', vars(m))\n"
        "def f(x):\n m.t += 1\n return x * m.g()",
        2,
    ),
    "step as a length": ("xs = []\ndef f(x):\n y = x * len(xs)\n xs.append(0)\n return y", 2),
    "previous": ("box.p = None\ndef f(x):\n p = box.p\n box.p = 3.0\n return x if p is None else x * p", 2),
    "first flag": ("def f(x):\n if not hasattr(box, 'on'):\n  box.on = True\n  return x\n return -x", 2),
    "first in a set": ("s = set()\ndef f(x):\n if 1 not in s:\n  s.add(1)\n  x = -x\n return x", 2),
    "set once": ("d = {}\ndef f(x):\n if 1 not in d:\n  d[1] = 3.0\n  return x\n return x * d[1]", 2),
    "set up once": ("def f(x):\n if not hasattr(box, 'on'):\n  w[...] = x\n  box.on = True\n w[0] += 1\n return -w", 2),
    "told from the first": (
        "box.k = None\ndef f(x):\n is_first = box.k is None\n if is_first: box.k = 'a'\n return x * is_first",
        2,
    ),
    "default item": ("d = collections.defaultdict(list)\ndef f(x):\n y = x * (1 in d)\n d[1]\n return y", 2),
    "step through __setattr__": (
        "class M:\n def __setattr__(self, k, v): super().__setattr__(k, v)\nm = M(); m.t = 0\n"
        "def f(x):\n m.t += 1\n return x * m.t",
        6,
    ),
    "optimizer": (
        "o = nk.optim.AdamW(0.1); box.p = [w]; box.s = o.init(box.p)\n"
        "def f(x):\n box.p, box.s = o.update([x], box.s, box.p)\n return box.p[0]",
        2,
    ),
    "registered parameters": (
        "class M:\n def __init__(self): vars(self)['p'] = {'w': w}\n"
        " def __setattr__(self, k, v): self.p[k] = v\n def __getattr__(self, k): return self.p[k]\n"
        "m = M()\ndef f(x):\n setattr(m, 'w', m.w + x)\n return m.w",
        1,
    ),
    "decay": ("def f(x):\n global lr\n lr *= 0.5\n return x * lr", 2),
    "key": (
        "box.key = nk.random.key(0)\n"
        "def f(x):\n box.key, key = nk.random.split(box.key)\n return nk.random.normal(key, 3)",
        2,
    ),
    "toggle": ("def f(x):\n global flag\n flag = not flag\n return x if flag else -x", 2),
    "first call": ("box.m = None\ndef f(x):\n box.m = x if box.m is None else box.m * 0.5 + x\n return box.m", 2),
    "growing": ("xs = []\ndef f(x):\n xs.append(x * len(xs))\n return nk.concat(xs)", 6),
    "window": ("q = collections.deque([w, -w], 2)\ndef f(x):\n q.append(q[0] + x)\n return sum(q)", 1),
    "queue": ("xs = list(range(9))\ndef f(x): return x * xs.pop(0)", 6),
    "rolled array": ("def f(x):\n global A\n A = np.roll(A, 1)\n return x * A", 3),
    "own iterator": (
        "class I:\n i = 0\n def __next__(self):\n  self.i += 1\n  return self.i\ni = I()\ndef f(x): return x * next(i)",
        6,
    ),
}


@pytest.mark.parametrize("case", STORES)
def test_stores_happen_at_each_call(case):
    text, most = STORES[case]
    script = Script(text)
    script.wrapped.explain(script.x)
    script.check(6)
    assert len(script.traces) <= most + 1


def test_each_call_stores_new_objects():
    script = Script("def f(x):\n box.a = box.b = Box()\n box.a.seen, box.a.rest = set(), []\n return x")
    for _ in range(3):
        script.check(1)
        script.run("assert box.a is box.b and vars(box.a) == {'seen': set(), 'rest': []}")
        script.run("box.a.seen.add(1); box.a.rest.append(1); box.a.more = 1")
    assert len(script.traces) == 1


@pytest.mark.parametrize(
    "setup",
    [
        "c.k = np.ones(6); c.v = c.k[:3]; c.get = lambda c: c.v",
        "c.k = np.ones(3); c.get = (lambda old: lambda _: old.k)(c)",
        "c.k = np.ones(3); c.all = [c]; c.get = lambda c: c.all[0].k",
    ],
)
def test_what_is_set_up_once_keeps_its_ties(setup):
    script = Script(f"box.c = None\ndef f(x):\n if not box.c: c = box.c = Box(); {setup}\n return x * box.c.get(box.c)")
    for change in ("", "box.c.k += 1", "box.c = None", "box.c.k += 2"):
        script.run(change)
        script.check()


def test_a_log_of_tensors_gets_each_calls():
    losses = []
    step = nk.jit(lambda x: losses.append(nk.sum(x)))
    for value in range(3):
        step(nk.full(2, float(value)))
    assert list(map(float, losses)) == [0, 2, 4]


REFUSED = {
    "generator": ("rng = np.random.default_rng(0)", "rng.normal(size=3)", "draws from the generator rng"),
    "bound draw": ("draw = np.random.RandomState(0).rand", "draw(3)", "draws from"),
    "NumPy's global": ("", "np.random.randn(3)", "global generator of numpy"),
    "Python's global": ("", "random.random()", "global generator of random"),
    "Python's gauss": ("", "random.gauss(0, 1)", "global generator of random"),
    "bound Python draw": ("draw = random.Random(0).random", "draw()", "draws from"),
    "no seed": ("", "np.random.default_rng().normal()", "no seed"),
    "iterator": ("box.batches = iter([1, 2])", "next(box.batches)", "advances the iterator box.batches"),
    "loop": ("g = (i for i in range(3))", "[i for i in g][0]", "advances the iterator g"),
    "collective": ("world = comm.world()", "world.all_reduce(A)", "calls all_reduce"),
    "item": ("def g():\n A[0] = 9\n return 1", "g()", "writes into the captured array A"),
    "in place": ("def g():\n box.a += 1\n return 1\nbox.a = A", "g()", "writes into the captured array box.a"),
    "out": ("", "np.add(A, 1, out=A)", "writes into the captured array A"),
    "view": ("", "(A.reshape(-1).fill(0) or 1)", "writes into the captured array A"),
    "caught": ("def g():\n try: return random.random()\n except Exception: return 0", "g()", "draws from"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_repeated_raises_with_nothing_lost(case):
    setup, expression, message = REFUSED[case]
    script = Script(f"{setup}\ndef f(x):\n global w\n w = w + x\n return x * {expression}")
    space = script.spaces[1]
    w = space["w"]
    with pytest.raises(nk.TracingError, match=message) as caught:
        script.wrapped(script.x)
    assert caught.value.line.startswith("<string>:") and caught.value.fix
    assert space["w"] is w and space["A"].tolist() == [1, 2, 3]


@pytest.mark.long
def test_a_librarys_draw_raises():
    stats = pytest.importorskip("scipy.stats")
    with pytest.raises(nk.TracingError, match="global generator of numpy"):
        nk.jit(lambda x: x + stats.norm.rvs())(nk.ones(2))


def test_the_callers_containers_change():
    def step(p, log):
        p["w"], p["old"] = p["w"] + 1, p["w"]
        p["inner"][0] = p["inner"][0] * 2
        p.pop("unused", None)
        log.append(nk.sum(p["w"]))
        return p

    results = []
    for function in (step, nk.jit(step)):
        p, log = {"w": nk.ones(2), "inner": (inner := [nk.ones(2), 3]), "unused": 1}, []
        for _ in range(3):
            returned = function(p, log=log)
        assert p["inner"] is inner and returned["w"] is p["w"]
        results.append([list(p), p["w"].tolist(), p["old"].tolist(), inner[0].tolist(), inner[1], *map(float, log)])
    assert results[0] == results[1]


def test_a_static_argument_may_be_mutable():
    class Model:
        scale = 1.0

        @nk.jit(static=0)
        def forward(self, x):
            self.last = x * self.scale
            return self.last

    first, second, x = Model(), Model(), nk.ones(2)
    for scale in (2.0, 3.0, 4.0):
        first.scale = scale
        assert first.forward(x).tolist() == first.last.tolist() == [scale] * 2
        assert second.forward(x).tolist() == [1, 1]


def test_an_equal_static_argument_is_read_itself():
    class Named:
        def __init__(self, scale):
            self.scale = scale

        def __hash__(self):
            return 0

        def __eq__(self, other):
            return True

    f = nk.jit(lambda x, named: x * named.scale, static=1)
    assert [f(nk.ones(1), Named(scale)).item() for scale in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_a_rebound_tensor_is_let_go():
    script = Script("p = {'w': w + 1}\ndef f(x): return x * p['w']")
    script.check(300)
    old = weakref.ref(script.spaces[1]["p"]["w"])
    script.run("p = {'w': w + 2}")
    assert old() is None
    script.check()


@pytest.mark.parametrize("wrap", [nk.jit, kernels.fuse])
def test_changes_are_seen_past_the_shortcut(wrap, monkeypatch):
    x = np.array([1.0, 2.0, 3.0])
    text = "def g(x): return x + A\ndef f(x): return g(x) * lr if flag else -x"
    script = Script(text, wrap, x=nk.asarray(x) if wrap is nk.jit else x)
    for change in ("lr = 2.0", "flag = False", "flag = True", "A[0] = 5", "A = A + 1", "lr = 3.0"):
        script.check(260 if len(script.traces) < 4 else 1)
        script.run(change)
    with monkeypatch.context() as patched:
        patched.setattr(script.wrapped, "_run", None)
        for _ in range(3):
            script.run("lr += 1; A += 1; flag = not flag")
            script.check()
    script.run("def g(x): return x - A\nflag = True")
    script.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["gradient", "micro-batches", "auto"])
def test_transforms_see_changes(kind):
    wrap, plain = {
        "gradient": (lambda f: nk.grad(nk.jit(f)), nk.grad),
        "micro-batches": (lambda f: nk.micro_batched(f, 2, batch=0), lambda f: f),
        "auto": (nk.jit(auto=True), lambda f: f),
    }[kind]
    x = nk.asarray(np.arange(12.0).reshape(4, 3), sbp=nk.S(0))
    script = Script("def f(x): return nk.mean(x * x * w * lr + A * x)", wrap, plain, x)
    for change in ("lr = 2.0", "w = w + 1", "A[0] = 7", "lr = 3.0", ""):
        script.check(1)
        script.run(change)


@pytest.mark.ranks(2)
def test_one_rank_may_trace_again_alone():
    script = Script("def f(x): return nk.sum(x * lr)", x=nk.ones(4, sbp=nk.S(0)))
    for value in (1.0, 2.0, 1.0, 0.5):
        if nk.rank() == 0:
            script.wrapped.explain(script.x)
        script.run(f"lr = {value}")
        script.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("term", ["x * lr + 0.5", "x ** (4 * lr)", "x * x[n] * lr"])
def test_one_rank_may_run_with_other_numbers_alone(term):
    script = Script(f"def f(x): return {term}", x=nk.arange(4.0))
    split = nk.ones(4, sbp=nk.S(0))
    for change in ("", "", "lr = 0.25", "lr = 0.5; n = 3", "n = 2"):
        script.run(change)
        assert nk.sum(script.wrapped(script.x) * split).item() == nk.sum(script.plain(script.x)).item()
        if nk.rank() == 0:
            script.run("old = lr, n; lr, n = 1.0, 1")
            script.wrapped(script.x)
            script.run("lr, n = old")


@pytest.mark.parametrize("term", ["A", "1"])
def test_compiled_code_sees_a_kernels_data_change(term):
    numba = pytest.importorskip("numba")
    script = Script(f"def f(x): return x * lr + {term} if flag else -x", kernels.fuse, x=np.ones(3))
    kernel = script.wrapped
    script.wrapped = numba.njit(lambda x: kernel(x))
    for change in ("flag = False", "flag = True", "lr = 2.0", "A[0] = 7", ""):
        script.check()
        script.run(change)


@pytest.mark.parametrize(
    "change", ["A[0] = 7", "A = A + 1", "A = A[::-1]", "A = A[:1]", "A = A.astype('f4')", "A = 2.5"]
)
def test_compiled_code_follows_a_captured_array(change):
    numba = pytest.importorskip("numba")
    script = Script("def f(x): return x * A", kernels.fuse, x=np.ones(3))
    kernel = script.wrapped
    script.wrapped = numba.njit(lambda x: kernel(x))
    for _ in range(2):
        script.check()
        script.run(change)
    script.check()


def test_a_large_dict_is_not_searched_for_texts():
    texts, text, uses = Texts(), "a", []
    texts.made(text, [], [lambda: uses.append(1)])
    texts.use([dict.fromkeys(range(1000), text)])
    assert not uses
    texts.use([{"name": text}])
    assert uses


def test_the_warning_names_the_variable():
    script = Script("box.depth = 0\ndef f(x): return x * len(range(box.depth))")
    with pytest.warns(nk.RetraceWarning, match=r"box\.depth keeps changing"):
        for _ in range(13):
            script.run("box.depth += 1")
            script.check(1)


def test_another_tracer_still_sees_each_line():
    lines, state = [], {"k": 1.0}

    def f(x):
        y = x * state["k"]
        return y

    def tracer(frame, event, _):
        if frame.f_code is f.__code__ and event == "line":
            lines.append(frame.f_lineno - f.__code__.co_firstlineno)
        return tracer

    jitted, x, outer = nk.jit(f), nk.ones(1), sys.gettrace()
    sys.settrace(tracer)
    try:
        jitted(x), jitted(x)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
    state["k"] = 2.0
    assert lines == [1, 2] and jitted(x).tolist() == [2]


def test_a_debugger_that_takes_over_leaves_nothing_stale():
    script, outer = Script("import sys\ndef f(x):\n sys.settrace(None)\n return x * lr"), sys.gettrace()
    try:
        script.check()
        script.run("lr = 2.0")
        script.check()
    finally:
        sys.settrace(outer)


def test_threads_trace_at_once():
    barrier, results = threading.Barrier(2), {}

    def work(name):
        state = types.SimpleNamespace(k=1.0)
        kernel = kernels.fuse(lambda x: (barrier.wait(10), x * state.k)[1])
        for state.k in (1.0, name):
            results[name] = kernel(np.ones(1)).tolist()

    threads = [threading.Thread(target=work, args=(name,)) for name in (2.0, 3.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {2.0: [2.0], 3.0: [3.0]}


@pytest.mark.parametrize("module", [argparse, dataclasses, pytest.param(dis, marks=pytest.mark.long), logging])
def test_depths_stay_within_the_stack(module):
    with open(module.__file__, encoding="utf-8") as file:
        codes = [compile(file.read(), "", "exec")]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        depths = frames.stack_depths(code).values()
        assert min(depths) >= 0 and max(depths) <= code.co_stacksize, code


STATE = """
box.k, box.w, box.on, box.t = 1.5, w + 1, True, 0
d, ws = {"a": 0.25, "b": [A * 3, 2]}, [w * 0.5]
def g(x): return nk.tanh(x) * lr
"""
TERMS = (
    *("lr", "n", "w", "A", "box.k", "box.w", "d['a']", "d['b'][0]", "d['b'][-1]", "d.get('c', 1.0)", "g(x)", "x"),
    *("sum(ws)", "len(ws)", "np.cos(A)", "A[n % 3]", "math.cos(lr)", "(x if box.on else 2.0)", "(1 if lr > 1 else x)"),
    "box.t",
)
STATEMENTS = ("box.t += 1", "box.k = box.k * 0.5 + 1", "box.on = not box.on", "d['a'] = lr", "pass", "pass")
EDITS = (
    *("lr = {0}", "n += 1", "w = w * {0}", "w += {0}", "A[1] = {0}", "A = A + {0}", "box.k = {0}", "box.w = w"),
    *("box.w = box.w - {0}", "box.on = not box.on", "d['a'] = {0}", "d['b'][0] *= {0}", "d['b'].append({0})"),
    *("d['c'] = {0}", "d.pop('c', 0)", "d = dict(d)", "ws.append(w * {0})", "ws[0] = A", "box = copy.copy(box)"),
    "def g(x): return nk.sin(x) + {0}",
)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(x, marks=pytest.mark.long) for x in range(6, 200))])
def test_random_changes(seed):
    rng = random.Random(seed)
    lines = [f" {rng.choice(STATEMENTS)}\n y = y {rng.choice('+-*')} {rng.choice(TERMS)}\n" for _ in range(5)]
    text = f"{STATE}def f(x):\n y = x\n{''.join(lines)} return nk.sum(y)"
    script = Script(text, lambda f: nk.grad(nk.jit(f)), nk.grad) if seed % 2 else Script(text)
    with warnings.catch_warnings(action="ignore", category=nk.RetraceWarning):
        for _ in range(12):
            script.check(1)
            script.run(rng.choice(EDITS).format(rng.choice([0.5, 1.25, 2.0])))


@pytest.mark.cuda
def test_a_captured_array_on_a_gpu_is_read_where_it_lies(cupy):
    state, x = {"w": cupy.asarray(np.ones(4, np.float32))}, cupy.asarray(np.arange(4, dtype=np.float32))
    kernel = kernels.fuse(lambda x: x * state["w"])
    assert kernel(x).get().tolist() == [0, 1, 2, 3]
    state["w"] = cupy.asarray(np.full(4, 2, np.float32))
    assert kernel(x).get().tolist() == [0, 2, 4, 6]
