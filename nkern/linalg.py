"""The array API standard's linear algebra, and NumPy's `norm`, `lstsq`, `eig` and `eigvals`.

A stack of matrices stays split along its stack. `qr`, `svd` and all that builds on them work on a tall matrix where its
rows lie. The other decompositions need each matrix whole.
"""

from nkern.api import linalg_handlers as linalg_handlers
from nkern.api.namespaces import attach
from nkern.infer.errors import LinAlgError

attach(globals(), "linalg", LinAlgError)
