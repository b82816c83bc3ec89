"""The processor to compile for: its features, its vector width and the block sizes that suit it."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from nkern.infer.dtypes import DType
from nkern.infer.errors import SetupError


@dataclass(frozen=True)
class Blocks:
    """The sizes that depend on the vector unit.

    Attributes:
        vector: the bytes in a vector.
        rows, vectors: the tile of a matmul that stays in registers.
        dots: the rows of a thin matmul whose dot products with four columns stay in registers.
        depth: the bytes of each row of the left operand in one pass over a tile. `rows` of them stay in L1.
        panel: the bytes of the packed right operand, which stays in L2.
    """

    vector: int
    rows: int
    vectors: int
    dots: int
    depth: int
    panel: int


BLOCKS = {
    "avx512": Blocks(vector=64, rows=6, vectors=4, dots=4, depth=1536, panel=512 << 10),
    "avx2": Blocks(vector=32, rows=6, vectors=2, dots=3, depth=1536, panel=288 << 10),
    "portable": Blocks(vector=16, rows=6, vectors=2, dots=3, depth=1024, panel=256 << 10),
}
# For bfloat16 matmuls on Intel's matrix unit. Storing sums between passes costs it more than a strip outside L1 does.
# Processors that have it have 2 MiB of L2, so their other matmuls take this panel too.
AMX_BLOCKS = Blocks(vector=64, rows=32, vectors=2, dots=4, depth=4096, panel=1 << 20)


@dataclass(frozen=True)
class Target:
    """What the machine code depends on, besides the kernel."""

    triple: str
    cpu: str
    features: str
    blocks: Blocks

    def lanes(self, dtype: DType) -> int:
        """Return how many elements fill a vector. Types narrower than 32 bits fill only part of one."""
        return self.blocks.vector // max(dtype.itemsize, 4)

    @property
    def converts_halves(self) -> bool:
        """Whether the processor has instructions between float16 and float32."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def masks_bytes(self) -> bool:
        """Whether a load or a store of elements narrower than 32 bits can have a mask."""
        return "+avx512bw" in self.features and self.blocks.vector == 64

    @property
    def multiplies_pairs(self) -> bool:
        """Whether bfloat16 matmuls gain from the instruction for pairs. Only AMD's is known to beat an FMA."""
        return "+avx512bf16" in self.features and self.cpu.startswith("znver") and self.blocks.vector == 64

    @property
    def has_amx(self) -> bool:
        return "+amx-bf16" in self.features and self.blocks.vector == 64


def host_target() -> Target:
    """Return the target for this host, at the width that `NKERN_VECTOR` forces, or else at its own."""
    return _host_target(os.environ.get("NKERN_VECTOR", ""))


@functools.cache
def _host_target(forced: str) -> Target:
    if forced and forced not in BLOCKS:
        raise SetupError(f"NKERN_VECTOR is {forced!r}.", f"Unset it, or set it to one of {', '.join(BLOCKS)}.")
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        features = {}
    if forced == "portable" and triple.startswith("x86_64"):
        cpu = "x86-64"
        features = {}
    elif forced == "avx2":
        features = {name: on and not name.startswith(("avx512", "avx10", "amx")) for name, on in features.items()}
    # A width beyond the host's still runs: LLVM makes each vector of several.
    own = "avx512" if features.get("avx512bw") else "avx2" if features.get("avx2") else "portable"
    listed = ",".join(("+" if on else "-") + name for name, on in sorted(features.items()))
    blocks = BLOCKS[forced or own]
    return Target(triple, cpu, listed, replace(blocks, panel=AMX_BLOCKS.panel) if "+amx-bf16" in listed else blocks)
