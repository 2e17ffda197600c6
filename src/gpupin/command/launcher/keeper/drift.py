"""Compare the checksums that the ranks send (boot/drift), and find those that drift or repeat each other."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from gpupin.base.errors import GpupinError

Checksum = Sequence[float] | None  # a weighted sum and its scale; None where there was nothing to read

# Relative differences that count as rounding. GPUs of different models may round a step differently, and some
# kernels add up a gradient in an order that changes from call to call.
_WEIGHT_ROUNDING = 1e-5
_GRADIENT_ROUNDING = 1e-4
_MAX_CHECKS = 256  # that are kept for the ranks which have yet to reach them

_INDEPENDENT = "gpupin launch --independent, if that is meant"
_WRAP = "model = gpupin.parallel(model), or DistributedDataParallel, before the first step"


class Row(NamedTuple):
    """One parameter at one check."""

    number: int
    name: str
    group: str | None  # the ranks over which a DDP wrapper averages it
    weight: Checksum
    gradient: Checksum  # what the optimizer is given
    own_gradient: Checksum  # what this rank's backward gave, before any averaging


class Report(NamedTuple):
    rank: int
    key: str  # names the optimizer
    step: int  # the check came before this one
    exchanged: bool  # the rank has sent or received tensors, other than through DDP, since its first step
    rows: list[Row]


Pairs = list[tuple[Row, Row]]


class DriftCheck:
    """It gives at most one warning of drift for each optimizer and for each cause, and one of repetition."""

    def __init__(self) -> None:
        self._checks: dict[tuple[str, int], list[Report]] = {}
        self._repeated_at: dict[tuple[str, int, int], bool] = {}  # whether two ranks' last check was the same
        self._repeated = False
        self._drifted: set[str] = set()  # the keys of optimizers
        self._causes: set[str] = set()

    def hear(self, text: str) -> GpupinError | None:
        try:
            *fields, rows = json.loads(text)
            report = Report._make([*fields, [Row(*row) for row in rows]])
        except (ValueError, TypeError):  # it was too long, and has been cut
            return None
        if len(self._checks) > _MAX_CHECKS:
            del self._checks[next(iter(self._checks))]
        others = self._checks.setdefault((report.key, report.step), [])
        warnings = [self._compare(*sorted((other, report))) for other in others if other.rank != report.rank]
        others.append(report)
        return next(filter(None, warnings), None)

    def _compare(self, first: Report, second: Report) -> GpupinError | None:
        theirs = {row[:3]: row for row in second.rows}
        pairs = [(row, theirs[row[:3]]) for row in first.rows if row[:3] in theirs]
        parted = [(a, b) for a, b in pairs if _differ(a.weight, b.weight, _WEIGHT_ROUNDING)]
        ranks = f"ranks {first.rank} and {second.rank}"

        # One batch can be the same by chance, as a warm-up is. So it takes two checks in a row.
        same = not parted and _all_equal([(a.own_gradient, b.own_gradient) for a, b in pairs])
        again = same and self._repeated_at.get((first.key, first.rank, second.rank))
        self._repeated_at[first.key, first.rank, second.rank] = same
        if again and not self._repeated:
            self._repeated = True
            return _repetition(ranks, pairs)

        found = _cause(pairs, parted, exchanged=first.exchanged or second.exchanged)
        if found is None or first.key in self._drifted:
            return None
        self._drifted.add(first.key)
        row, cause, fix = found
        if cause in self._causes:
            return None
        self._causes.add(cause)
        where = f"{row.name} differs between {ranks} after step {first.step - 1}"
        return GpupinError(
            f"the ranks' weights have drifted apart: {where}", [f"most likely {cause}"], [fix, _INDEPENDENT]
        )


def _cause(pairs: Pairs, parted: Pairs, *, exchanged: bool) -> tuple[Row, str, str] | None:
    """A parameter that should not have parted, the likely cause, and a fix. None if all may be meant to differ."""
    if not parted:
        return None
    if wrapped := [(a, b) for a, b in parted if a.group is not None]:
        if _all_equal([(a.gradient, b.gradient) for a, b in wrapped]):
            cause = "a checkpoint was loaded on only some ranks, or their optimizers or learning rates differ"
            return wrapped[0][0], cause, "make every change to the weights and the optimizer on all ranks"
        cause = "the forward goes around DistributedDataParallel through `.module`, so nothing averages the gradients"
        return (
            wrapped[0][0],
            cause,
            "call the wrapper itself, and make each step's last backward outside no_sync()",
        )
    if _all_equal([(a.gradient, b.gradient) for a, b in pairs]):
        cause = "the ranks started from different weights, since their gradients are the same"
        return parted[0][0], cause, "broadcast rank 0's weights before the first step"
    if exchanged:  # the parameters may be shards or stages
        return None
    return parted[0][0], "nothing averages its gradient, so each rank trains a copy of its own", _WRAP


def _repetition(ranks: str, pairs: Pairs) -> GpupinError:
    name = next(row.name for row, _ in pairs if row.own_gradient and row.own_gradient[1])
    return GpupinError(
        f"{ranks} compute the same thing, so the extra GPUs add nothing",
        [f"each gets the same gradient for {name}", "most likely every rank loads the same batches"],
        [
            "a DistributedSampler, or gpupin.shard(loader); for random data, a seed for each rank",
            _INDEPENDENT,
        ],
    )


def _differ(one: Checksum, other: Checksum, rounding: float) -> bool:
    return bool(one and other and abs(one[0] - other[0]) > rounding * max(one[1], other[1]))


def _all_equal(gradients: Sequence[tuple[Checksum, Checksum]]) -> bool:
    """Gradients that are missing, or zero on both ranks, prove nothing."""
    known = [(one, other) for one, other in gradients if one and other and (one[1] or other[1])]
    return bool(known) and not any(_differ(one, other, _GRADIENT_ROUNDING) for one, other in known)
