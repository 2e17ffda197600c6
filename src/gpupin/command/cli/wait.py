"""`gpupin wait`"""

from gpupin.base.text import printable, say
from gpupin.command.cli.parser import Parser
from gpupin.command.records.naming import find_jobs
from gpupin.command.records.record import DONE, totals
from gpupin.command.records.store import Store

_DESCRIPTION = "Wait until the jobs have ended. The status is 1 unless each has a record and is done."
_EXAMPLES = """\
  gpupin wait 42-81 && python plot.py
  gpupin wait $(gpupin run -d train.py)"""


def main(words: list[str]) -> int:
    parser = Parser("wait", _DESCRIPTION, _EXAMPLES)
    parser.add_jobs("+")
    args = parser.parse_args(words)
    store, ended = Store(), []
    jobs, is_whole = find_jobs(store, args.jobs)
    for job in jobs:
        ended.append(record := store.wait_for(job))
        if record.state != DONE:
            say(printable(record.ending))
    if len(ended) > 1:
        say(totals(ended))
    return 0 if is_whole and all(record.state == DONE for record in ended) else 1
