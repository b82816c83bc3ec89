"""Neural-network functions on tensors, with PyTorch's meanings."""

from nkern.api.namespaces import fill

__all__ = fill(globals())
