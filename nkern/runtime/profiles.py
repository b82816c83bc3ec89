"""The device profile that this process plans with: the one that was calibrated for its processor, or the default."""

import contextlib
import functools
import hashlib
import logging
import platform
from dataclasses import replace
from pathlib import Path

from nkern.backends import cache
from nkern.infer.errors import Error
from nkern.infer.layout.profile import DeviceProfile
from nkern.runtime.cores import thread_count

_log = logging.getLogger("nkern")
_current: DeviceProfile | None = None


def device_profile() -> DeviceProfile:
    """Return the profile that new plans are made for, with this rank's count of threads."""
    global _current
    _current = _current or _stored()
    cores = thread_count()
    if _current.cores != cores:
        _current = replace(_current, cores=cores)
    return _current


def adopt(profile: DeviceProfile, save: bool) -> None:
    """Plan with a profile from now on, and perhaps in later processes."""
    global _current
    _current = profile
    if save and not cache.save(_name(), profile.to_json().encode()):
        _log.warning("The cache folder cannot be written to, so the device profile was not saved.")


def _stored() -> DeviceProfile:
    text = cache.load(_name())
    try:
        return DeviceProfile() if text is None else DeviceProfile.from_json(text)
    except Error as error:
        _log.warning("The device profile %s is ignored: %s Run `nkern calibrate`.", _name(), error.cause)
        return DeviceProfile()


@functools.cache
def _name() -> str:
    """Machines of several kinds may share a home folder."""
    kind = [platform.machine()]
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        first = lines.read(8192).partition("\n\n")[0].splitlines()
        kind += [line for line in first if line.startswith(("model", "cpu family", "cache size", "CPU part"))]
    return f"profile-{hashlib.sha256(repr(kind).encode()).hexdigest()[:12]}.json"
