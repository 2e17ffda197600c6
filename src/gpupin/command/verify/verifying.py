"""Which runs of the script a verdict takes. A right script needs two; each further run rules out a false alarm."""

from collections.abc import Callable

from gpupin.base.errors import GpupinError
from gpupin.base.text import printable, say
from gpupin.command.verify import comparing
from gpupin.command.verify.comparing import Verdict
from gpupin.command.verify.protection import ALLOW_WRITES, Protection
from gpupin.command.verify.runs import Run
from gpupin.in_job.recording.steps import Orders

# It is given the orders, and words for the user that say which run this is.
Start = Callable[[Orders, str], Run]


def verify(on_ranks: Start, as_one: Start, *, eager: bool = False) -> Verdict:
    together = on_ranks(Orders(eager=eager), "on the ranks")
    if len(together.ranks) == 1:
        raise GpupinError("the job had only one rank", fixes=["--gpus 2"])
    if verdict := comparing.judge_lone_ranks(together.ranks):
        return verdict
    orders = Orders(str(together.folder), len(together.ranks), eager=eager)
    alone = as_one(orders, "as one process")
    if alone.failure:
        return _failed(alone, "as one process")
    if not alone.ranks:
        advice = (
            "the script must call an optimizer's step() or backward(), in a Python that loads gpupin's hooks"
        )
        return comparing.unknown("no-steps", "the script ended without a step", advice)

    found = alone.ranks[0][-1].findings
    if _differ(alone, together) and (found.in_turn or found.stacked):
        changed = orders._replace(in_turn=found.in_turn, stacked=found.stacked)
        second = as_one(changed, "as one process, following the ranks more closely")
        # A larger batch is only a possibility, and counts if the gradients bear it out.
        if second.ranks and not second.failure and not (found.stacked and _differ(second, together)):
            alone, orders = second, changed
    if _differ(alone, together) and (common := alone.ranks[0][-1].findings.common):
        together = on_ranks(
            orders._replace(common=common), "on the ranks, with rank 0's draws for whole steps"
        )

    if not _differ(alone, together):
        if together.failure or not together.ranks:
            return _failed(together, "on the ranks")
        return comparing.judge(alone.ranks[0], together.ranks, None)
    again = as_one(orders, "as one process again").ranks
    verdict = comparing.judge(alone.ranks[0], together.ranks, again[0] if again else None)
    # What compiled code draws cannot be seen.
    if verdict.cause == "randomness" and found.compiles and not eager:
        verdict = verify(on_ranks, as_one, eager=True)
        return verdict._replace(summary=f"{verdict.summary} (with torch.compile off)")
    return verdict


def _differ(alone: Run, together: Run) -> bool:
    return comparing.first_difference(alone.ranks[0], together.ranks) is not None


def _failed(run: Run, label: str) -> Verdict:
    say("\n".join(["the script's last lines:", *map(printable, run.last_words.splitlines()[-15:])]))
    advice = None
    if run.protection is Protection.LANDLOCK:
        advice = (
            f"on this machine the script may write only in $TMPDIR. If that is why it failed: {ALLOW_WRITES}"
        )
    elif run.protection is Protection.OVERLAY:
        advice = f"if it could not reach or write a file that it usually can: {ALLOW_WRITES}"
    return comparing.unknown(
        "failed", f"the script failed {label}: {run.failure or 'it made no step'}", advice
    )
