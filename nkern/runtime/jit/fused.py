"""Kernels on plain arrays, which Python and Numba's compiled code can both call."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar, cast

from nkern.infer import overrides
from nkern.infer.errors import Error, TracingError
from nkern.infer.layout.environment import providers
from nkern.infer.tracebacks import trim
from nkern.runtime.jit.jitted import Args, Jitted
from nkern.runtime.native_hook import MISSED
from nkern.runtime.tracing import active

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_made: collections.Counter[str] = collections.Counter()


class Fused(Jitted):
    """What `kernels.fuse` returns: a `jit` function on plain arrays, which also takes `out=`."""

    _is_local = True
    living: ClassVar[weakref.WeakSet["Fused"]] = weakref.WeakSet()

    def __init__(self, function: Callable[..., object], **options: Any) -> None:
        super().__init__(function, **options)
        self.living.add(self)
        name = f"{self.__module__}.{getattr(function, '__qualname__', '')}"
        _made[name] += 1
        # Another process that runs the same code gives it the same.
        self._birth = f"{name} #{_made[name]}"

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        # This repeats the way to the shortcut, since taking `out` from `kwargs` there would slow it by a third.
        operands = args
        options: Args = ()
        check = self._check
        if kwargs or len(args) > self._varying:
            operands, options = self._flat(args, kwargs)
        captured = check()
        if captured is not None:
            result = self._cache.shortcut(check, operands + captured if captured else operands, options, out)
            if result is not MISSED:
                return result
        if len(self._checks) > 1:
            result = self._other_shortcut(operands, options, out)
            if result is not MISSED:
                return result
        if active.get() is None and not (overrides.active and overrides.find(args, kwargs)):
            try:
                return self._run(args, kwargs, out)
            except Error as error:
                trim(error)
                raise
        if out is not None:
            raise TracingError(f"{self._name} cannot take out= inside a traced function.", "Use its result.")
        return self._function(*args, **kwargs)

    def _like(self, function: Callable[..., object]) -> "Fused":
        return Fused(function, **self._options)

    @functools.cached_property
    def _numba_type_(self) -> object:
        """Numba asks for this, so it learns of nkern only when it meets a kernel."""
        return providers["numba_lowering"]().type_of(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if getattr(sys.modules.get(self.__module__), self._name, None) is self:
            return str(self._name)
        return functools.partial(Fused, static=tuple(sorted(self._static, key=repr))), (self._function,)


class Kernel(Fused, Generic[_Arguments, _Result]):
    """A kernel that Python calls as the function itself, which then has a short way of its own to its program."""

    if TYPE_CHECKING:

        def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result: ...


def kernel(*static: str) -> Callable[[Callable[_Arguments, _Result]], Kernel[_Arguments, _Result]]:
    """Return the decorator that makes a `Kernel` of a function, whose `static` parameters shape its plan."""

    def decorate(function: Callable[_Arguments, _Result]) -> Kernel[_Arguments, _Result]:
        own = type("Kernel", (Kernel,), {"__call__": staticmethod(function)})
        return cast(Kernel[_Arguments, _Result], own(function, static=static))

    return decorate
