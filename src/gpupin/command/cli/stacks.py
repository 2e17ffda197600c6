"""`gpupin stacks`"""

from gpupin.base.errors import GpupinError
from gpupin.base.text import printable
from gpupin.command.cli.parser import Parser
from gpupin.command.launcher.stacks import choose_job, describe_stacks, running_jobs
from gpupin.command.records.record import RUNNING
from gpupin.command.records.store import Store

_DESCRIPTION = """\
Show where each rank of one of your running jobs is now. Equal stacks are grouped, and the
odd one out comes last. The job goes on."""
_EXAMPLES = """\
  gpupin stacks                   your only job on this machine
  gpupin stacks 42                the job with that number in `gpupin jobs`
  gpupin stacks 20261225-0600     the job whose run id starts so"""


def main(words: list[str]) -> int:
    parser = Parser("stacks", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("job", nargs="?", metavar="JOB", help="a number or run id, if you have several jobs")
    parser.add_argument("--all-threads", action="store_true", help="not only each main thread")
    args = parser.parse_args(words)
    jobs = running_jobs()
    run_id = choose_job(args.job if args.job in jobs else _run_id(args.job), jobs)
    lines = describe_stacks(jobs[run_id], all_threads=args.all_threads)
    print(printable(f"run {run_id}, innermost call last"), *lines, sep="\n")
    return 0


def _run_id(name: str | None) -> str | None:
    """The run id of the job with that number. Any other name stays as it is."""
    store = Store()
    if name is None or name not in map(str, store.numbers()):
        return name
    record = store.read(int(name))
    if record.state != RUNNING:
        raise GpupinError(f"job {record.id} has no stacks, because it is not running", [record.ending])
    return record.run_id or name
