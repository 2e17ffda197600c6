import pytest

from gpupin.command.verify import comparing
from gpupin.in_job.recording.steps import Findings, Sketch, Step


def step(*gradient, **changes):
    gradients = {"weight": Sketch(2, list(gradient))}
    return Step(gradients, {}, Sketch(0, []), [], [0.1], 32, 0, False, 0, True, 2)._replace(**changes)


def with_own_work(loss, *gradient):
    return step(1, 2, own_losses=[loss], own_gradient=Sketch(1, list(gradient)))


RIGHT, WRONG = step(1, 2), step(2, 1)
SAMPLED = step(1, 2, findings=Findings(has_other_batches=True))
DOUBTED = step(1, 2, findings=Findings(doubt="noise"))


@pytest.mark.parametrize(
    ("alone", "ranks", "status", "cause"),
    [
        ([RIGHT], [[step(1.0001, 2)]] * 2, 0, None),
        ([step(1, 2, precision=16)], [[step(1.02, 2)]] * 2, 0, None),
        ([RIGHT], [[step(0.5, 1)]] * 2, 1, "sum"),
        ([step(1, 2, has_drawn=True)], [[step(0.5, 1, generators=1)]] * 2, 1, "sum"),
        ([RIGHT], [[step(2, 4)]] * 2, 1, "corrected-twice"),
        ([RIGHT], [[RIGHT], [WRONG]], 1, "not-averaged"),
        ([RIGHT], [[step(float("nan"), 2)]] * 2, 1, "between-samples"),
        ([RIGHT, RIGHT], [[RIGHT, RIGHT], [RIGHT]], 1, "skipped-step"),
        ([RIGHT, RIGHT], [[step(1, 2, rates=[0.2]), WRONG]] * 2, 1, "learning-rate"),
        ([RIGHT], [[step(2, 1, statistics=3)], [step(2, 1, statistics=4)]], 1, "batch-norm"),
        ([RIGHT], [[step(2, 1, statistics=3)]] * 2, 1, "between-samples"),
        ([SAMPLED], [[WRONG]] * 2, 1, "other-batches"),
        ([step(1, 2, has_drawn=True)], [[WRONG]] * 2, 1, "between-samples"),
        ([step(0, 0)], [[step(0, 0)]] * 2, 2, "no-gradients"),
        ([DOUBTED], [[RIGHT]] * 2, 0, None),
        ([DOUBTED], [[WRONG]] * 2, 2, "randomness"),
        ([DOUBTED], [[RIGHT], [WRONG]], 1, "not-averaged"),
        ([RIGHT], [[with_own_work(5, 1, 2)]] * 2, 1, "not-divided"),
        ([RIGHT], [[with_own_work(5, 1, 2)], [with_own_work(5, 2, 1)]], 0, None),
        ([RIGHT], [[with_own_work(5, 1, 2)], [with_own_work(6, 1, 2)]], 0, None),
    ],
)
def test_the_likely_cause(alone, ranks, status, cause):
    verdict = comparing.judge(alone, ranks, alone)
    assert (verdict.status, verdict.cause) == (status, cause)


def test_a_script_that_differs_from_itself_cannot_be_told():
    assert comparing.judge([RIGHT], [[WRONG]] * 2, [step(3, 3)]).cause == "randomness"
