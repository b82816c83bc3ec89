"""The table that tells the native runner where one call's memory is.

It holds the address of the scratch memory, a shift of zero, a null array, the call's arrays, and then its shifts.
"""

import numpy as np

from nkern.arrays import memory

SCRATCH_SLOT, ZERO_SLOT, NULL_SLOT, FIRST_ARRAY_SLOT = range(4)

# Something whose data is at address zero, for an operand that its shift and offset alone locate.
_ZEROS = np.zeros(memory.DATA_OFFSET + 8, np.uint8)
NULL_ARRAY = memory.address(_ZEROS)
