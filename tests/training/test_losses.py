"""Each loss gives one process's weights with no warning, or stops before its first step."""

import json
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import Host

import gpupin

HERE = Path(__file__).parent

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def losses(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return __import__("losses")


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu-2", "simulated-3"])
def test_every_loss(tmp_path, libraries, losses, place):
    kind, ranks = place.split("-")
    options = (
        ["--cpu", "--nproc", ranks] if kind == "cpu" else ["--simulate", "8", "--gpus", ranks, "--strict"]
    )
    job = Host(tmp_path, libraries).start("launch", *options, HERE / "losses.py")
    assert job.wait() == 0, job.err
    assert json.loads(job.out.splitlines()[-1]) == {
        "tried": len(losses.EXACT) + len(losses.STOPPED),
        "faults": {},
    }
    assert "gpupin: the" not in job.err


@pytest.mark.slow
@pytest.mark.gpus(3, ranks=3, strict=True)
@pytest.mark.parametrize(
    "name",
    [
        "label smoothing",
        "empty mask with a clamp",
        "several terms",
        "learned weights",
        "root of totals",
        "Dice",
        "levels that some ranks skip",
        "in-batch negatives",
    ],
)
def test_on_three_gpus(losses, name):
    assert losses.faults(gpupin.init(), [name]) == {}


@pytest.mark.gpus(2, ranks=2, strict=True)
def test_with_one_row_for_each_rank_a_number_in_doubt_stops(losses):
    job = gpupin.init()
    for name in ("sum by the rows", "soft labels", "kl_div batchmean", "penalty by a total", "Dice"):
        assert losses.fault_of_exact(losses.EXACT[name], job, 9, 1, 2) is None
    for name in ("mean times the rows", "sum by twice the rows", "a penalty by the rows"):
        assert "may be a constant or come from len(x)" in losses.fault_of_exact(
            losses.EXACT[name], job, 9, 1, 2
        )


@pytest.mark.slow
@pytest.mark.gpus(3, ranks=3, strict=True)
def test_any_sum_of_exact_terms_on_any_number_of_samples(losses):
    job = gpupin.init()
    term = st.tuples(st.sampled_from(list(losses.EXACT)), st.sampled_from([1, 0.3, -0.07, 1.5]))

    @settings(max_examples=25, phases=[Phase.generate], database=None, derandomize=True, deadline=None)
    @given(
        st.lists(term, min_size=1, max_size=3, unique_by=lambda term: term[0]),
        st.integers(1, 30),
        st.integers(4, 12),
        st.booleans(),
    )
    def check(terms, length, batch_size, scaled):
        def loss_of(batch):
            loss = sum(weight * losses.EXACT[name](batch) for name, weight in terms)
            return loss * 0.7 if scaled else loss

        assert losses.fault_of_exact(loss_of, job, length, 1, batch_size) is None, terms

    check()
