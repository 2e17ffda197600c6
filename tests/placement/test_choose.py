"""The pure functions that decide, called directly."""

import pytest

from gpupin.base.units import GIB
from gpupin.gpus.claims.claim import Claim
from gpupin.gpus.devices.model import Gpu
from gpupin.gpus.placement.choose import after_queue, choose
from gpupin.gpus.placement.occupancy import Occupancy
from gpupin.gpus.placement.request import make_request

HELD = (Claim("holder", ()),)


def card(index, *, gib=16, generation=(8, 0), name="A", problem=None, **state):
    size = gib * GIB
    gpu = Gpu(index, f"GPU-{index}", name, None, size, 0, size, 0, generation, (), problem=problem)
    return Occupancy(gpu, **{"spare": size, **state})


def chosen(pool, links=None, **options):
    cards = choose(make_request(**options), pool, links or {})
    return cards and [card.gpu.index for card in cards]


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ({"gib": 32, "generation": (7, 0)}, {"gib": 16, "generation": (8, 0)}),
        ({"gib": 24, "generation": (8, 9)}, {"gib": 80, "generation": (8, 0)}),
        ({"generation": (8, 0)}, {"generation": (9, 0)}),
        ({"gib": 80, "busy": True}, {}),
        ({"gib": 80, "claims": HELD}, {}),
        ({"gib": 80, "problem": "lost"}, {}),
    ],
)
def test_the_better_gpu_wins(worse, better):
    assert chosen([card(0, **worse), card(1, **better)]) == [1]


def test_too_few_idle_gpus_give_nothing():
    assert chosen([card(0), card(1, busy=True)], gpus=2) is None


def test_one_model_beats_the_largest_gpu():
    assert chosen([card(0, gib=80, name="B"), card(1), card(2)], gpus=2) == [1, 2]


def test_the_weakest_link_decides():
    links = {(0, 1): 900, (0, 2): 900, (0, 3): 10, (1, 2): 20, (1, 3): 30, (2, 3): 30}
    assert chosen([card(n) for n in range(4)], links | {(1, 2): 40, (0, 1): 20}, gpus=3) == [1, 2, 3]


@pytest.mark.parametrize(
    ("state", "options", "taken"),
    [
        ({"busy": True}, {}, True),
        ({"busy": True}, {"wait": True}, False),
        ({"claims": HELD}, {}, False),
        ({"claims": HELD}, {"force": True}, True),
        ({"problem": "lost"}, {"force": True}, False),
    ],
)
def test_a_named_gpu(state, options, taken):
    assert bool(chosen([card(0, **state)], on=0, **options)) == taken


def test_a_sharer_joins_sharers_but_not_a_job_that_runs_alone():
    shared = card(1, claims=(Claim("sharer", (), memory=GIB),), spare=8 * GIB)
    assert chosen([card(0, claims=HELD), shared], memory="8G") == [1]
    assert chosen([card(0, claims=HELD), shared], memory="9G") is None


@pytest.mark.parametrize(("state", "kept"), [({"claims": HELD}, True), ({"busy": True}, False)])
def test_an_idle_gpu_is_kept_only_for_a_waiter_that_claims_are_blocking(state, kept):
    waiter = Claim("waiter", ("GPU-0", "GPU-1"), waiting=True, count=2)
    cards, served = after_queue([card(0, **state), card(1)], [waiter])
    assert (served == [waiter], chosen(cards) is None) == (kept, kept)
