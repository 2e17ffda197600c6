"""The order of the queue. Every waiter works it out alone, from the same claims, so all reach the same order.

The next turn goes to the user who holds the fewest GPUs, and among equals to the one whose last turn is longest
ago. A newcomer goes behind the users who wait with nothing, and ahead of those who are being served. Each user's own
tickets keep their order.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from gpupin.gpus.claims.claim import Claim

_MAX_SHARING_RUNS = 32  # of one sweep, for which memory is set aside


def in_turn(waiters: Sequence[Claim], claims: Sequence[Claim]) -> list[Claim]:
    """Put the waiters in order. A sweep's ticket comes once for each of the runs that could start together."""
    holdings = {(claim.uid, uuid) for claim in claims if not claim.waiting for uuid in claim.gpus}
    held = Counter(uid for uid, _ in holdings)
    arrivals = sorted(waiters, key=lambda waiter: (waiter.since, waiter.id))
    return list(_by_user(arrivals, claims, held))


def last_served(uid: int, claims: Sequence[Claim]) -> float:
    """When that user last got GPUs, as far as the live claims and tickets tell."""
    return max((claim.served for claim in claims if claim.uid == uid), default=0)


def served_on_arrival(uid: int, claims: Sequence[Claim]) -> float:
    """The `served` of a new ticket. If it were always 0, newcomers could starve those who have had a turn."""
    waiting = {claim.uid for claim in claims if claim.waiting}
    empty_handed = waiting - {claim.uid for claim in claims if not claim.waiting}
    if uid in waiting:
        return last_served(uid, claims)
    return max((claim.served for claim in claims if claim.uid in empty_handed), default=0)


def _by_user(waiters: Sequence[Claim], claims: Sequence[Claim], held: Counter[int]) -> Iterator[Claim]:
    lines: dict[int, deque[Claim]] = {}
    for waiter in waiters:
        at_once = _MAX_SHARING_RUNS if waiter.memory else len(waiter.gpus)
        lines.setdefault(waiter.uid, deque()).extend([waiter] * min(waiter.runs, at_once))
    # The second item is the user's latest turn in this order, so that one who has just had a turn goes last.
    users = [(held[uid], 0, last_served(uid, claims), line[0].since, uid) for uid, line in lines.items()]
    heapq.heapify(users)
    turn = 0
    while users:
        uid = heapq.heappop(users)[-1]
        yield (waiter := lines[uid].popleft())
        held[uid] += waiter.count
        turn += 1
        if lines[uid]:
            heapq.heappush(users, (held[uid], turn, 0, 0, uid))
