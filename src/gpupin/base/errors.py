"""The one error type."""

from __future__ import annotations  # the start-up hooks load this in older Pythons too

import errno
from collections.abc import Iterable

from gpupin.base.text import printable

BAD_USAGE = 2
TIMED_OUT = 124
REFUSED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127

LIMIT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class GpupinError(RuntimeError):
    """What happened (`summary`), what shows it (`evidence`) and what to do next (`fixes`).

    `status` is the exit status that the command line gives for it.
    """

    def __init__(
        self, summary: str, evidence: Iterable[str] = (), fixes: Iterable[str] = (), status: int = REFUSED
    ) -> None:
        self.summary = summary
        self.evidence = tuple(evidence)
        self.fixes = tuple(fixes)
        self.status = status
        # Pickling rebuilds an exception from these.
        super().__init__(summary, self.evidence, self.fixes, status)

    def __str__(self) -> str:
        lines = [self.summary, *(f"  {line}" for line in self.evidence)]
        lines += (f"  try: {fix}" for fix in self.fixes)
        return "\n".join(printable(line) for line in lines)


class PeerFailedError(GpupinError):
    """This rank fails only because another one did. Its type, in a traceback, tells gpupin to blame the other."""


def out_of_resources(error: BaseException) -> GpupinError:
    return GpupinError(
        f"cannot start the job: {getattr(error, 'strerror', None) or str(error) or 'out of memory'}",
        fixes=["a higher limit on open files (ulimit -n), processes (ulimit -u) or memory (ulimit -v)"],
    )


def bad_usage(summary: str, *fixes: str) -> GpupinError:
    return GpupinError(summary, fixes=fixes, status=BAD_USAGE)


# A pattern for the errors of torch that say only that another rank has gone.
LOST_PEER = (
    r"Connection (closed|reset) by peer|Connection was likely closed|connectFullMesh failed"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|DistNetworkError: (Failed to|Broken)|^RuntimeError: Broken pipe"
    r"|gloo/transport.*(Broken pipe|Read error|Connection refused|Socket closed|Socket unexpectedly closed)"
)
