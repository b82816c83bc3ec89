"""What `x.flags` gives."""

from dataclasses import replace

from nkern.infer.errors import ArgumentError
from nkern.runtime import views
from nkern.runtime.tensor_data import Tensor, View

_LETTERS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "O": "owndata", "A": "aligned"}
_LETTERS |= {"X": "writebackifcopy"}


class Flags:
    """The flags that NumPy's array would have. They describe a tensor's strides, which are not those of its shards."""

    __slots__ = ("_tensor",)

    def __init__(self, x: Tensor) -> None:
        self._tensor = views.own(x)

    @property
    def c_contiguous(self) -> bool:
        """Whether it is row-major, with no gaps."""
        return self._tensor._chain.is_contiguous

    @property
    def f_contiguous(self) -> bool:
        """Whether it is column-major, with no gaps."""
        chain = self._tensor._chain
        return chain.stand_in().flags.f_contiguous and not chain.is_part

    contiguous = c_contiguous

    @property
    def aligned(self) -> bool:
        """True."""
        return True

    @property
    def writebackifcopy(self) -> bool:
        """False."""
        return False

    @property
    def forc(self) -> bool:
        """Whether it is either."""
        return self.f_contiguous or self.c_contiguous

    @property
    def fnc(self) -> bool:
        """Whether it is only column-major."""
        return self.f_contiguous and not self.c_contiguous

    @property
    def owndata(self) -> bool:
        """Whether it is no view."""
        return self._tensor._base is self._tensor

    @property
    def writeable(self) -> bool:
        """Whether it can be written to. This can be set."""
        return self._tensor._chain.is_writable

    @writeable.setter
    def writeable(self, is_writable: bool) -> None:
        x = self._tensor
        if bool(is_writable) == self.writeable:
            return
        if is_writable and not x._base._chain.is_writable and not self.owndata:
            raise ArgumentError("a view of a read-only tensor cannot be made writable.")
        view = x._view or View(None, x._chain)
        views.attach(x, view._replace(chain=replace(view.chain, is_writable=bool(is_writable))))

    def __getitem__(self, key: str) -> bool:
        name = _LETTERS.get(key, key.lower())
        if not key.isupper() or not hasattr(self, name):
            raise KeyError(key)
        return bool(getattr(self, name))

    def __setitem__(self, key: str, value: bool) -> None:
        if key not in ("W", "WRITEABLE"):
            raise KeyError(key)
        self.writeable = value

    def __repr__(self) -> str:
        return "".join(f"  {name.upper()} : {getattr(self, name)}\n" for name in _LETTERS.values())
