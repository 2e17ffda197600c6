"""`gpupin verify`"""

import argparse
import json
import math
import tempfile
from functools import partial
from pathlib import Path

from gpupin.base.errors import GpupinError, bad_usage
from gpupin.base.text import printable, say
from gpupin.command.cli.parser import Parser
from gpupin.command.launcher import options, signals
from gpupin.command.launcher.words import position_of
from gpupin.command.verify import comparing
from gpupin.command.verify.comparing import Verdict
from gpupin.command.verify.runs import Run, Runner
from gpupin.command.verify.verifying import verify
from gpupin.in_job.recording.steps import Orders

_DESCRIPTION = """\
Run a script for a few optimizer steps as one process and on several ranks, with dropout off,
and compare the gradients. Your files stay as they are, whatever the script writes.
Exit status: 0 same, 1 different, 2 could not tell."""
_EXAMPLES = """\
  gpupin verify train.py                   on two idle GPUs
  gpupin verify --simulate 2 train.py      on simulated ones
  gpupin verify --cpu --nproc 3 --steps 20 train.py --batch-size 32"""
_LEFT_OUT = ("no-hooks", "dry-run", "json", "independent")
_OPTIONS = [o for o in (*options.WHICH_GPUS, *options.THE_RUN, *options.THE_RANKS) if o.name not in _LEFT_OUT]
_MAX_STEPS = 1000


def main(words: list[str]) -> int:
    parser = Parser("verify", _DESCRIPTION, _EXAMPLES, "gpupin verify [options] [--] COMMAND...")
    parser.add_argument("--steps", type=int, default=5, metavar="N", help="how many to compare (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--allow-writes", action="store_true", help="let the script change your files")
    parser.add_options(_OPTIONS, "as for `gpupin launch`, but with two ranks by default")
    parser.add_command()
    args = parser.parse_args(words)
    parser.take_command(args)
    if not 1 <= args.steps <= _MAX_STEPS:
        raise bad_usage(f"--steps takes a count from 1 to {_MAX_STEPS}")
    if "1" in (args.gpus, str(args.nproc)):
        raise bad_usage("verify compares several ranks with one, so it needs at least 2")
    try:
        verdict = _verify(args)
    except GpupinError as error:
        say(str(error))
        verdict = comparing.unknown("refused", error.summary, next(iter(error.fixes), None))
    _show(verdict, as_json=args.json)
    return verdict.status


def _verify(args: argparse.Namespace) -> Verdict:
    if position_of(["docker"], args.command) is not None:
        fix = "docker run ... gpupin verify train.py, with gpupin installed in the image"
        raise GpupinError("docker's daemon would run the script, out of verify's sight", fixes=[fix])
    several: dict[str, object] = (
        {"nproc": args.nproc or 2} if args.cpu else {"gpus": args.gpus or (None if args.on else 2)}
    )
    one: dict[str, object] = {"nproc": 1} if args.cpu else {"gpus": 1}
    signals.exit_on_ending_signals()  # so that the job is ended, and its folders are removed
    with tempfile.TemporaryDirectory(prefix="gpupin-verify-") as folder:
        runner = Runner(
            Path(folder).resolve(), args.command, args.steps, args.log_dir, protect=not args.allow_writes
        )
        return verify(partial(_start, runner, args, several), partial(_start, runner, args, one))


def _start(
    runner: Runner, args: argparse.Namespace, changes: dict[str, object], orders: Orders, label: str
) -> Run:
    values = {**vars(args), **changes, "log_dir": None}
    words = []
    for option in _OPTIONS:
        value = values[option.keyword]
        for each in value if isinstance(value, list) else [value]:
            words += option.words(each)
    if not args.quiet:
        say(f"running the script {label}")
    return runner.run(words, orders)


def _show(verdict: Verdict, *, as_json: bool) -> None:
    if as_json:
        fields = (
            verdict.difference._asdict()
            if verdict.difference
            else dict.fromkeys(comparing.Difference._fields)
        )
        if not math.isfinite(fields["error"] or 0):
            fields["error"] = None
        summary = {"result": verdict.result.value, "summary": verdict.summary, "cause": verdict.cause}
        print(json.dumps({**summary, "advice": verdict.advice, **fields}))
        return
    print(printable(f"{verdict.result.value}: {verdict.summary[0].lower()}{verdict.summary[1:]}"))
    if verdict.advice:
        print(f"  {'likely cause' if verdict.status == 1 else 'try'}: {verdict.advice}")
