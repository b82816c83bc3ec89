"""Neural-network functions on tensors, with PyTorch's meanings."""

from nkern.api.namespaces import attach

attach(globals(), "nn")
