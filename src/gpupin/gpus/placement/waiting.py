"""Who is in the queue, and what a waiter has to watch so that it notices its turn at little cost.

Reading all claims costs time in proportion to the queue's length, so hundreds of waiters cannot each do it often.
But a waiter cannot start before an earlier one of its user that asks for no more than it does. Call those its leaders.
- A waiter with leaders watches one ticket only. Near the front that is the first leader's, and further back
  that of the leader halfway to the front.
- A waiter with no leader watches the waiters ahead of it, and all jobs, since the end of any can change whose turn it
  is. It also polls NVML, because a process outside gpupin ends without any sign in the claims.
A waiter reads everything again when a watched claim ends or falls asleep, and otherwise only now and then.

Nothing here bears on safety. A waiter that watches the wrong thing starts late, but never on a held GPU.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpupin.gpus.claims.claim import Claim
from gpupin.gpus.devices.processes import is_stopped, pid_space
from gpupin.gpus.placement.occupancy import Occupancy

# All in seconds.
_PAUSE_AT_FRONT = 0.1
_PAUSE_BEHIND = 0.2
_PAUSE_PER_ROUND = 0.15  # hardly a job is over sooner, so a waiter cannot come to the front faster than this
LONGEST_PAUSE = 2.0
_REREAD_PER_WAITER = 0.6  # so that all waiters together read all claims less than twice a second
_ASLEEP_AFTER = 15.0  # a waiter that has not touched its ticket for this long is passed over


class Watch(NamedTuple):
    claims: list[Claim]  # read everything again as soon as one of these ends or falls asleep
    pause: float  # seconds between checks of those claims
    lasts: float  # seconds after which to read everything again in any case
    polls_gpus: bool


def plan_watch(
    mine: Claim, pool: Sequence[Occupancy], ahead: Sequence[Claim], claims: Sequence[Claim]
) -> Watch:
    """`ahead` are the earlier waiters that compete with this one, and `claims` are all on the machine."""
    leaders = [waiter for waiter in ahead if waiter.uid == mine.uid and leads(waiter, mine)]
    lasts = max(LONGEST_PAUSE, _REREAD_PER_WAITER * sum(claim.waiting for claim in claims))
    if leaders:
        # The number of jobs that each GPU has to run before this waiter's turn.
        rounds = sum(waiter.count / len(waiter.gpus) for waiter in leaders)
        watched = leaders[0] if rounds < 1 else leaders[(len(leaders) - 1) // 2]
        pause = min(_PAUSE_BEHIND + _PAUSE_PER_ROUND * rounds, LONGEST_PAUSE)
        return Watch([watched], pause, lasts, polls_gpus=False)
    holders = [claim for claim in claims if not claim.waiting]
    # Of one user's equal requests, the first starts before the others, so it is enough to watch that one.
    firsts = {(waiter.uid, waiter.gpus, waiter.count, waiter.memory): waiter for waiter in reversed(ahead)}
    # While jobs hold all the GPUs alone, only the end of one of their claims can help.
    all_held = all(any(not claim.waiting and not claim.memory for claim in card.claims) for card in pool)
    return Watch([*holders, *firsts.values()], _PAUSE_AT_FRONT, lasts, polls_gpus=not all_held)


def leads(earlier: Claim, later: Claim) -> bool:
    """Whether the earlier waiter could start whenever the later one could, and so always goes first."""
    needs_no_more = earlier.count <= later.count and (earlier.memory or math.inf) <= (
        later.memory or math.inf
    )
    return needs_no_more and set(earlier.gpus).issuperset(later.gpus)


def awake_waiters(claims: Sequence[Claim], own: Sequence[str] = ()) -> list[Claim]:
    """The waiters in the caller's queue that are still polling. `own` are the claims that the caller runs under.

    A waiter outside a job may be waiting for that job to end, so it must not block the jobs started inside it.
    Each job therefore has a separate inner queue.
    """
    return [claim for claim in claims if claim.waiting and set(claim.parents) == set(own) and is_awake(claim)]


def is_awake(waiter: Claim) -> bool:
    if abs(time.time() - waiter.touched) > _ASLEEP_AFTER:
        return False
    return waiter.pid_space != pid_space() or not is_stopped(waiter.pid)
