"""What a traced function stores is stored at each call, and what cannot be repeated is refused."""

import itertools

import pytest
from captured import Script

import nkern as nk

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


# One number, the names by which it is stored, and the other ways in which it is read.
ALIASES = {
    "class": ("Box.t = 1", ["Box.t"], ["box.t", "type(box).t", "vars(Box)['t']"]),
    "instance": ("box.t = 1; d = vars(box)", ["box.t", "d['t']"], ["sum(d.values())"]),
    "list": ("xs = [0, 1]", ["xs[1]", "xs[-1]"], ["sum(xs)"]),
    "global": ("names = globals()", ["n", "names['n']"], []),
}


@pytest.mark.parametrize("order", ["rw", "wr", "wrw", "rwr"])
@pytest.mark.parametrize("case", ALIASES)
def test_a_number_that_is_read_by_another_name_still_advances(case, order):
    setup, stored, others = ALIASES[case]
    for target, read, update in itertools.product(stored, stored + others, ("+= 1", "*= 2")):
        lines = {"w": f" {target} {update}\n", "r": f" x = x + {read}\n"}
        body = "".join(lines[step] for step in order)
        Script(f"{setup}\ndef f(x):\n global n\n{body} return x").check(5)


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
