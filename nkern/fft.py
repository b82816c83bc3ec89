"""The array API standard's Fourier transforms. One along a split axis splits another first, or else gathers."""

from nkern.api.creation import fftfreq, rfftfreq
from nkern.api.namespaces import attach

attach(globals(), "fft", fftfreq, rfftfreq)
