"""An op's configuration, and the signature that inference gives it."""

import functools
from dataclasses import dataclass
from typing import Any

from nkern.infer.errors import ArgumentError
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.symbols import Symbol, spelled


@dataclass(frozen=True, eq=False)
class OpConfig(Symbol):
    """A primitive's name and attributes."""

    op: str
    attributes: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, op: str, /, **attributes: Any) -> "OpConfig":
        """Make a configuration from keywords, whose order does not matter."""
        return _config(spelled((op, *attributes.values())), op, **attributes)

    @functools.cached_property
    def _by_name(self) -> dict[str, Any]:
        return dict(self.attributes)

    def __getitem__(self, name: str) -> Any:
        if name not in self._by_name:
            raise ArgumentError(f"the op {self.op!r} needs the attribute {name!r}.")
        return self._by_name[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute that may have been left out."""
        return self._by_name.get(name, default)


@functools.lru_cache(maxsize=1024)
def _config(spelling: str, op: str, /, **attributes: Any) -> OpConfig:
    """The spelling keeps apart the values that Python calls equal, such as 0, 0.0 and -0.0."""
    return OpConfig(op, tuple(sorted(attributes.items())))


@dataclass(frozen=True, eq=False)
class OpSignature(Symbol):
    """The layout in which an op needs each input, and the one in which it then gives its output."""

    _is_plain = True

    inputs: tuple[TensorSpec, ...]
    output: TensorSpec

    @functools.cached_property
    def _largest(self) -> int:
        """The most elements that an input or the output has."""
        return max(spec.size for spec in (*self.inputs, self.output))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Every result. `output` is the first."""
        return (self.output,)
