"""The pool gives up its idle blocks before an allocation fails."""

from launch import script


def test_an_allocation_that_needs_the_idle_blocks_succeeds():
    script("""
        import resource
        from nkern.arrays import memory

        def allocated(mib):
            return memory.empty((mib << 20,), np.dtype("u1"))

        needy = nk.op("n -> n")(lambda x: x + np.zeros(150 << 20, "u1")[0])
        needy(nk.ones(1))[0]
        allocated(200)
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (50 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
        assert float(needy(nk.ones(1))[0]) == 1
        allocated(200)
        kept = allocated(150)
        try:
            allocated(150)
        except nk.OutOfMemoryError:
            pass
        else:
            raise AssertionError("the limit does not hold")
    """)
