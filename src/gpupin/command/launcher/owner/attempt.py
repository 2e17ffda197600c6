"""Run one attempt of a job, so that no process outlives it. The caller is the job's owner: it holds the claim.

    gpupin           the owner: the process that the shell knows, and that receives signals
     |- cat          a witness, which dies of signals that went to the whole process group (signals.py)
     `- job-keeper   in a session of its own, so that a kill of the group misses it (keeper.py)
         `- ranks    in the owner's process group, so Ctrl-C, Ctrl-Z and pdb work as usual

The owner and the keeper both adopt orphans, and whichever outlives the other kills what is left. Under
`unshare --pid` without `setsid`, the group was made outside the job's namespace, and a kill of it while the ranks start
can leave their children alive.
"""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from gpupin.base.errors import REFUSED, GpupinError, out_of_resources
from gpupin.base.text import say
from gpupin.command.launcher import process_tree, signals
from gpupin.command.launcher.keeper.keeper import GRACE_AFTER_SIGNAL, Attempt, Keeper
from gpupin.command.launcher.link import (
    MAX_PIECE,
    CheckIn,
    Heard,
    Link,
    Message,
    OutcomePiece,
    PassOn,
    Reading,
    connected,
)
from gpupin.command.launcher.outcome import Ending, Outcome
from gpupin.in_job.hooking.interactive import KEEPER_NAME

_AWAITED = {*signals.PASSED_ON, signals.STOP, signal.SIGWINCH, signal.SIGCHLD, signal.SIGALRM}
_FROM_KERNEL = 0x80  # the si_code of a signal that the terminal sent
_TEND_EVERY = 0.5  # seconds
Tend = Callable[[Reading], int | None]


def run_attempt(attempt: Attempt, tend: Tend = lambda _: None) -> Outcome:
    """Start the processes and see them to their end. It may be called again.

    `tend` is shown the keeper's newest reading twice a second and at the end. It may return an order of signals.py.
    From the first call on this process's signals stay blocked, and one that comes between attempts goes to the next.
    If Ctrl-C ended the job, this raises KeyboardInterrupt.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = {*_AWAITED, signals.WARNING} if attempt.heeds_warning else _AWAITED
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    process_tree.adopt_orphans()
    to_keeper, to_owner = connected()
    sys.stdout.flush()
    gc.freeze()  # the collector would otherwise copy the pages that both processes share
    keeper = os.fork()
    if keeper == 0:
        to_keeper.close()
        _be_keeper(attempt, to_owner)
    to_owner.close()
    owner = _OwnersSide(to_keeper, attempt.earlier)
    status = owner.relay_signals(keeper, awaited, tend)
    to_keeper.close()
    process_tree.kill_descendants()
    if status < 0:  # the keeper was killed before it could
        attempt.processes_gone()
    tend(owner.reading._replace(is_ending=True))
    if owner.typed and status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    outcome = owner.outcome(status)._replace(signals=tuple(owner.came), typed=owner.typed)
    lately = time.monotonic() - max(GRACE_AFTER_SIGNAL, attempt.plan.job.grace or 0)
    if status == 0 and any(owner.came[number] > lately for number in owner.came.keys() & signals.PASSED_ON):
        return outcome._replace(after_signal=True)
    return outcome


def _be_keeper(attempt: Attempt, to_owner: Link) -> NoReturn:
    outcome = Outcome(Ending.STOPPED, REFUSED)
    try:
        process_tree.adopt_orphans()
        process_tree.rename(KEEPER_NAME)  # `killall -9 gpupin` must leave someone to clear up
        try:
            keeper = Keeper(attempt, to_owner)
            keeper.start()
        except GpupinError:
            raise
        except (OSError, RuntimeError, MemoryError) as error:  # a thread that cannot start is a RuntimeError
            raise out_of_resources(error) from None
        outcome = keeper.watch()
    except GpupinError as error:
        outcome = Outcome(Ending.REFUSED, error.status, error)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            process_tree.kill_descendants()
            attempt.processes_gone()
            if outcome.status:
                import pickle  # a job that succeeds does not need it

                data = pickle.dumps(outcome)
                for start in range(0, len(data), MAX_PIECE):
                    to_owner.send(OutcomePiece(data[start : start + MAX_PIECE]))
        finally:
            os._exit(outcome.status)


class _OwnersSide:
    def __init__(self, link: Link, earlier: Reading) -> None:
        self._link, self._pickled = link, b""
        self._witness = signals.Witness()  # it must be there before any rank runs
        self.reading = earlier._replace(is_ending=False)
        self.typed = False  # whether Ctrl-C was
        self.came: dict[int, float] = {}  # when each signal last did

    def relay_signals(self, keeper: int, awaited: set[int], tend: Tend) -> int:
        """Tell the keeper of signals until it ends, and return its status."""
        while isinstance(message := self._link.receive(), CheckIn) and message.pid:
            signals.answer(message, self._link)
        self._take(message)
        # `sigtimedwait` would need no timer, but it returns garbage if its time runs out while Ctrl-Z has stopped it.
        signal.setitimer(signal.ITIMER_REAL, _TEND_EVERY, _TEND_EVERY)
        while True:
            heard = signal.sigwaitinfo(awaited)
            pid, status = os.waitpid(keeper, os.WNOHANG) if heard.si_signo == signal.SIGCHLD else (0, 0)
            for message in self._link.arrived():
                self._take(message)
            if pid:
                signal.setitimer(signal.ITIMER_REAL, 0)
                self._witness.dismiss()
                return os.waitstatus_to_exitcode(status)
            if heard.si_signo not in (signal.SIGALRM, signal.SIGCHLD):
                self._relay(heard.si_signo, from_terminal=heard.si_code == _FROM_KERNEL)
            elif heard.si_signo == signal.SIGALRM and (order := tend(self.reading)) is not None:
                self._link.send(Heard(order))

    def _take(self, message: Message | None) -> None:
        if isinstance(message, Reading):
            self.reading = message
        elif isinstance(message, OutcomePiece):
            self._pickled += message.data

    def _relay(self, number: int, *, from_terminal: bool) -> None:
        if signal.getsignal(number) is not signal.SIG_IGN:
            self.came[signal.SIGTERM if number == signals.STOP else number] = time.monotonic()
        if number == signals.STOP:
            say("stopping the job, as you asked")
        self._link.send(Heard(number))
        if typed := from_terminal and number in (signal.SIGINT, signal.SIGQUIT):
            self.typed = True
            self._witness.renew()
        if number in signals.PASSED_ON:
            self._link.send(PassOn(number, to_all=not (typed or self._witness.also_got(number))))

    def outcome(self, status: int) -> Outcome:
        if status < 0:
            error = GpupinError(f"the job's keeper was killed by signal {-status}, so the job was stopped")
            return Outcome(Ending.STOPPED, 128 - status, error, after_signal=True)
        if not self._pickled:
            return Outcome(Ending.STOPPED if status else Ending.SUCCEEDED, status)
        import pickle

        outcome: Outcome = pickle.loads(self._pickled)
        return outcome
