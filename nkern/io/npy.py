"""NumPy's .npy files."""

import io
import tokenize

import numpy as np
from numpy.lib import format as npy

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import FormatError, located
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.paths import PathLike
from nkern.io.errors import about
from nkern.io.file_group import FileGroup
from nkern.io.loading import PlannedLoad, load_all, placement_or_default
from nkern.io.reading import InputFile, StoredArray
from nkern.io.writing import SAME_TENSORS, savable, write_file
from nkern.runtime.tensor import Tensor

# NumPy refuses a header of more than 10,000 characters.
_HEADER_BYTES = 2**14
# Version 3 differs from 2 only in the encoding of the names of fields, which tensors do not have.
_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0, (3, 0): npy.read_array_header_2_0}


@located
def load_npy(path: PathLike, *, placement: Placement | None = None, sbp: SBPLike | None = None) -> Tensor:
    """Return the array in a .npy file as a tensor. Each rank of the placement reads its own part.

    >>> nk.save_npy("x.npy", nk.arange(4))
    >>> nk.load_npy("x.npy", sbp=nk.S(0)).tolist()
    [0, 1, 2, 3]
    """
    where = placement_or_default(placement)

    def choose(path: str) -> dict[str, PlannedLoad]:
        file = InputFile(path)
        offset, shape, is_fortran, dtype = _read_header(file)
        with about(path):
            spec = TensorSpec.create(shape, dtype, where, sbp)
        stored = StoredArray(file, offset, spec.shape[::-1] if is_fortran else spec.shape, dtype)
        file.require(offset + stored.nbytes)
        return {"array": PlannedLoad(stored, spec, is_fortran)}

    return load_all("load_npy", path, where, choose)["array"]


@located
def save_npy(path: PathLike, x: object) -> None:
    """Write a tensor as a .npy file. Each of its ranks writes its own part, and a failure leaves any old file whole."""
    group = FileGroup("save_npy", [x.placement] if isinstance(x, Tensor) else [])
    if not group.is_member:
        group.outcome()
        return
    with group.working_on(path):
        with group.step(SAME_TENSORS) as step:
            tensor, fact = savable("the tensor" if isinstance(x, Tensor) else "the array", x, group)
            step.facts = [fact]
            shard = tensor._shard
            if isinstance(shard, np.ndarray):
                step.own = {"C": shard.flags.c_contiguous, "F": shard.flags.f_contiguous}
        # As NumPy does, write in Fortran order what lies so in memory, since transposing takes longer than writing.
        orders = [order for order in step.by_rank.values() if order]
        is_fortran = all(order["F"] for order in orders) and not all(order["C"] for order in orders)
        header = io.BytesIO()
        fields = {"descr": tensor.dtype.str, "fortran_order": is_fortran, "shape": tensor.shape}
        npy.write_array_header_1_0(header, fields)
        stored = tensor.transpose() if is_fortran else tensor
        # A new view may have no shard or fingerprint yet.
        stored._check_usable()
        write_file(group, header.getvalue(), [stored])


def _read_header(file: InputFile) -> tuple[int, Shape, bool, DType]:
    start = file.read(0, _HEADER_BYTES)
    if not npy.MAGIC_PREFIX.startswith(start[: len(npy.MAGIC_PREFIX)]):
        raise file.wrong_kind("a .npy file")
    file.require(npy.MAGIC_LEN + 2)
    stream = io.BytesIO(start)
    version = npy.read_magic(stream)
    if version not in _READERS:
        raise FormatError(f"{file.path} has version {version} of the .npy format, and 1 to 3 can be read.")
    try:
        shape, is_fortran, dtype = _READERS[version](stream)
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        if str(error).startswith("EOF") and file.size < _HEADER_BYTES:
            file.require(file.size + 1)
        raise FormatError(f"{file.path} has a header that cannot be read: {error!s:.200}") from None
    # The format has no name for bfloat16, so NumPy writes it as two plain bytes.
    is_bfloat16 = dtype.str == "|V2" and dtype.names is None and dtype.subdtype is None
    return stream.tell(), shape, is_fortran, dtypes.bfloat16() if is_bfloat16 else dtype
