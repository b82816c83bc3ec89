"""Runs a program that captures state both plainly and under `jit`, to compare the two."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import os
import random
import threading
import types

import numpy as np

import nkern as nk
from nkern import comm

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
