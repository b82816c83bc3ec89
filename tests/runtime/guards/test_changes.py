"""`jit` gives what the plain function would, after what it captures has changed."""

import pytest
from captured import Script

# A program, and then statements that each change its result.
CHANGES = {
    "global": ("def f(x): return x * lr", "lr = 2.0", "lr = 3", "lr = -0.0", "lr = w"),
    "vars of a class": (
        "Box.a = 1\ndef f(x): return x * sum(v for k, v in vars(Box).items() if len(k) == 1)",
        "Box.a = 2",
        "Box.b = 3",
        "Box.b = w",
        "del Box.a",
    ),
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
