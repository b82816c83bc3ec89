"""The array API standard's Fourier transforms. One along a split axis splits another first, or else gathers.

>>> spectrum = nk.fft.rfft(nk.asarray([1.0, 0.0, -1.0, 0.0]))
>>> abs(spectrum).tolist(), nk.fft.irfft(spectrum).tolist()
([0.0, 2.0, 0.0], [1.0, 0.0, -1.0, 0.0])
"""

from nkern.api.creation import fftfreq, rfftfreq
from nkern.api.namespaces import attach

attach(globals(), "fft", fftfreq, rfftfreq)
