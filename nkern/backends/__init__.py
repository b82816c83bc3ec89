"""From a plan's kernels to something that runs: machine code, or NumPy calls. It knows nothing of ranks."""

from nkern.arrays import devices
from nkern.backends.cuda.device import CudaGpu

# Arrays lie below the back ends, so they are told whose GPU they use. This loads neither CuPy nor a driver.
devices.register(CudaGpu())
