"""What `gpupin verify` tells a run of the script, and what the run's recorder writes of each optimizer step."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Orders(NamedTuple):
    """A run that `follows` the first run of the ranks gets their batches and random numbers. See `tape.py`."""

    follows: str = ""  # that run's folder
    ranks: int = 0  # how many it had
    in_turn: Sequence[str] = ()  # the calls for which one process takes each rank's results in turn
    stacked: Sequence[str] = ()  # the draws for which one process takes all ranks' numbers, in a larger batch
    common: Sequence[str] = ()  # the draws for which every rank takes rank 0's numbers
    eager: bool = False  # torch.compile is off


class Sketch(NamedTuple):
    """A tensor's size, and a short random projection of it, which keeps distances and ratios to within a tenth."""

    size: int
    values: list[float]


class Findings(NamedTuple):
    """What one process has found so far, in following the ranks."""

    is_per_rank: bool = False  # each rank has a whole batch, so this process took them all together
    has_other_batches: bool = False  # the ranks' batches are neither shares of this one's nor whole ones
    has_whole_passes: bool = False  # each rank's pass is as long as this one's
    doubt: str = ""  # a random draw or batch for which it could not take the ranks', or not with certainty
    # What another attempt could try, as for `Orders`.
    in_turn: Sequence[str] = ()
    stacked: Sequence[str] = ()
    common: Sequence[str] = ()
    compiles: bool = False  # the script has called torch.compile


class Step(NamedTuple):
    gradients: dict[str, Sketch]  # by the parameter's name
    weights: dict[str, Sketch]  # only at an optimizer's first step
    own_gradient: Sketch  # of all parameters, before the ranks' gradients are averaged
    own_losses: list[float]
    rates: list[float]
    precision: int  # the bits of the narrowest type that the script computes in
    generators: int  # a checksum of the global random generators' states
    has_drawn: bool  # the script has used them in a way that cannot be followed
    statistics: float  # a sum over BatchNorm's running means, before the last backward
    in_group: bool  # the process has joined a process group
    world_size: int
    findings: Findings = Findings()


def write_orders(folder: Path, orders: Orders) -> None:
    (folder / "orders.json").write_text(json.dumps(orders))


def read_orders(folder: Path) -> Orders:
    return Orders(*json.loads((folder / "orders.json").read_text()))


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.jsonl"


def append(file: Path, step: Step) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps(step._asdict()) + "\n")


def count(file: Path) -> int:
    return file.read_bytes().count(b"\n") if file.exists() else 0


def read_run(folder: Path) -> list[list[Step]]:
    """Each rank's steps. It is empty if no rank made one."""
    by_rank = {int(file.stem): _read(file) for file in folder.glob("*.jsonl")}
    size = max((steps[0].world_size for steps in by_rank.values() if steps), default=0)
    return [by_rank.get(rank, []) for rank in range(size)]


def _read(file: Path) -> list[Step]:
    steps = []
    for line in file.read_text().split("\n")[:-1]:  # a rank that was killed may have left half a line
        fields = json.loads(line)
        for key in ("gradients", "weights"):
            fields[key] = {name: Sketch(*sketch) for name, sketch in fields[key].items()}
        fields.update(own_gradient=Sketch(*fields["own_gradient"]), findings=Findings(*fields["findings"]))
        steps.append(Step(**fields))
    return steps
