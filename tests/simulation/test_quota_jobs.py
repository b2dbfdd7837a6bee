"""A job against each kind of provider, with `respect_rate_limits=True`."""

import pytest

from tests.support import virtual_time
from tests.support.quota_jobs import JOBS

# Where only refusals show the limit, or where the first wave is over before any quota is known.
MORE_REFUSALS = {
    "one window, 420 routes": 0.05,
    "one window, 5 keys": 0.05,
    "Retry-After, one limit for 12 routes": 0.35,
    "Groq, an unstated limit for each minute": 0.12,
    "Gemini, a wait in the body": 0.05,
    "Docker Hub, a window after the figure": 0.06,  # the probes of two hours
}


@pytest.mark.parametrize("name", JOBS)
def test_job_takes_about_the_least_time_and_is_seldom_refused(name):
    job = JOBS[name]
    result = virtual_time.run(job.run())
    assert result.seconds <= 1.15 * virtual_time.run(job.least_time())
    assert result.refused <= MORE_REFUSALS.get(name, 0.02) * len(job.items)
    assert result.lost <= 0.005 * len(job.items)
