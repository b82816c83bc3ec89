"""Ctrl-C leaves the weights of one whole step, and is never lost. Each job takes real signals, so it is a process."""

import textwrap

import pytest
from launch import script
from layouts import LONG

START = f"""
import os, random, signal, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
ROUNDS = {200 if LONG else 20}

def interrupted(loop, after):
    "Return the seconds from a Ctrl-C to its KeyboardInterrupt."
    start, timer = time.monotonic(), threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        while time.monotonic() < start + after + 10:
            loop()
    except KeyboardInterrupt:
        return time.monotonic() - start - after
    raise AssertionError("the interrupt was lost")

def whole(*tensors):
    return len({{value for x in tensors for value in x.numpy()[[0, -1]].tolist()}}) == 1

def ctrl_c():
    signal.raise_signal(signal.SIGINT)
"""


def job(source, ranks=None):
    return script(START + textwrap.dedent(source), ranks, timeout=300)


# A busy machine can pause a step for longer than the 50 ms that an interrupt waits.
@pytest.mark.timed
def test_every_kind_of_loop_leaves_whole_steps():
    result = job("""
        from nkern.native import direct_methods

        w, b = nk.zeros(2**16), nk.zeros(3)
        step = nk.jit(lambda w, b: (w + 1, b + 1), donate=(0, 1))
        bump = nk.jit(lambda x: x + 1, donate=0)

        def in_place():
            global w, b
            w += 1
            b += 1

        def assigned():
            w[:] = w + 1
            b[:] = b + 1

        def donated():
            global w, b
            w, b = step(w, b)

        def slow_wrapper(w, b):
            w = bump(w)
            time.sleep(0.06)
            return w, bump(b)

        def wrapped():
            global w, b
            w, b = slow_wrapper(w, b)

        def natively():
            direct_methods.install()
            w[0] = w[-1] = w[0] + 1
            b[:] = w[0]

        loops = [(in_place, ROUNDS), (assigned, ROUNDS), (donated, ROUNDS), (wrapped, ROUNDS // 10), (natively, ROUNDS)]
        for loop, rounds in loops:
            loop(), loop()
            for _ in range(rounds):
                # As a notebook does before each cell.
                signal.signal(signal.SIGINT, signal.default_int_handler)
                loop()
                assert interrupted(loop, random.uniform(0.001, 0.004)) < 1.5
                assert whole(w, b), loop.__name__

        def inside(x):
            ctrl_c()
            return x + 1

        once = nk.jit(lambda x: nk.op("n -> n")(inside)(x) * 2, donate=0)
        x, start = nk.zeros(4), time.monotonic()
        try:
            x = once(x)
            time.sleep(10)
        except KeyboardInterrupt:
            assert x.tolist() == [2] * 4 and time.monotonic() < start + 9
        else:
            raise AssertionError("the interrupt was lost")
    """)
    assert not result.stderr.count("KeyboardInterrupt")


def test_finalisers_second_interrupts_and_the_users_own_handler():
    result = job("""
        from nkern.arrays.memory import pool

        class Finalised:
            def __del__(self):
                ctrl_c()

        try:
            Finalised()
            time.sleep(10)
        except KeyboardInterrupt:
            print("finaliser")

        w = nk.zeros(2**16)
        def rebound():
            global w
            w = w + 1
        rebound()
        for _ in range(ROUNDS):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            interrupted(rebound, random.uniform(0.001, 0.004))
        assert all(watch() is not None for watch, _ in pool._leases.values())

        def stepped(action):
            op = nk.op("n -> n")(lambda x: action() or x)
            return nk.jit(lambda x: op(x) * 2, donate=0)(nk.ones(2))

        try:
            stepped(lambda: (ctrl_c(), ctrl_c(), print("not reached")))
        except KeyboardInterrupt:
            print("second")

        heard = []
        signal.signal(signal.SIGINT, own := lambda *_: heard.append(1))
        stepped(ctrl_c)
        time.sleep(0.1)
        assert heard == [1] and signal.getsignal(signal.SIGINT) is own
    """)
    assert result.stdout.split() == ["finaliser", "second"] and "KeyboardInterrupt" not in result.stderr


@pytest.mark.long
def test_a_step_that_waits_for_a_rank_is_interrupted():
    source = """
        w = nk.zeros(4, sbp=nk.S(0))
        step = nk.jit(lambda w: w + w.sum(), donate=0)
        w = step(w)
        if nk.rank() == 0:
            assert interrupted(lambda: step(w), 0.2) < 5
        nk.comm.world().barrier()
    """
    job(source, 2)
