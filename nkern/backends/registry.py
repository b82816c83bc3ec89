"""The back ends that there are."""

from nkern.backends.buffer_map import BufferMap
from nkern.backends.cpu.backend import CpuBackend
from nkern.backends.cuda.backend import CudaBackend
from nkern.backends.interface import Backend, Settings
from nkern.backends.numpy.backend import NumpyBackend

# A step goes to the first that takes it. Prologues run in this order too: a GPU's adds its arrays to the frame, and
# the CPU's then lists them all.
BACKENDS: tuple[type[Backend], ...] = (CudaBackend, CpuBackend, NumpyBackend)


def backends_for(buffers: BufferMap, settings: Settings, is_compiled: bool) -> list[Backend]:
    """Return the back ends for the devices that a plan uses. Unless it `is_compiled`, NumPy has all the host's work."""
    kinds = [kind for kind in BACKENDS if is_compiled or kind is not CpuBackend]
    return [kind(buffers, settings) for kind in kinds if kind.device in buffers.devices]
