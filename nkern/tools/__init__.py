"""The doctor, the profiler, calibration, the checker of ops, and the `nkern` command."""
