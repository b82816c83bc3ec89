import pytest

from nkern import infer


@pytest.fixture
def no_jobs_left():
    """Discard the test's jobs afterwards, so that the next may use their names."""
    yield
    for job in infer.jobs().values():
        job.discard()
