import os

import pytest
from soak import VICTIMS, soak


@pytest.mark.slow
def test_random_faults_leave_nothing_behind_and_no_gpu_is_given_twice(host):
    struck, faults = soak(host, jobs=30, seed=1)
    assert faults == []
    always = ["claim file", "lost GPU", "sweep", "detached", "reinstall", "lock file"]
    assert [kind for kind in always if not struck[kind]] == []
    assert struck["full disk"] or os.geteuid() != 0
    assert sum(struck[victim] for victim in filter(None, set(VICTIMS))) >= 5


def test_the_soak_notices_jobs_that_cannot_see_each_other(host):
    _, faults = soak(host, jobs=8, seed=1, share_claims=False)
    assert any(fault.startswith("two jobs on GPU") for fault in faults)
