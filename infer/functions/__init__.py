"""The composites: functions of values that add primitives to a graph. `registry` says how a public one is declared."""

# Every composite is written with operators, so they come with any module of this package.
from nkern.infer.functions import methods as methods
