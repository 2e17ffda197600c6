"""Run one attempt of a job, so that no process outlives it. The caller is the job's owner: it holds the claim.

    gpupin           the owner: the process that the shell knows, and that receives signals
     |- cat          a witness, which dies of signals that went to the whole process group (signals.py)
     `- job-keeper   in a session of its own, so that a kill of the group misses it (keeper.py)
         `- ranks    in the owner's process group, so Ctrl-C, Ctrl-Z and pdb work as usual

The owner and the keeper both adopt orphans, and whichever outlives the other kills what is left.
"""

import gc
import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpupin.boot.channel import KEEPER_NAME
from gpupin.errors import REFUSED, GpupinError, out_of_resources
from gpupin.launcher import process_tree, signals
from gpupin.launcher.gauges import ENDING
from gpupin.launcher.keeper import GRACE_AFTER_SIGNAL, Attempt, Keeper
from gpupin.launcher.outcome import Ending, Outcome
from gpupin.text import say

_AWAITED = {*signals.PASSED_ON, signals.STOP, signal.SIGWINCH, signal.SIGCHLD, signal.SIGALRM}
_FROM_KERNEL = 0x80  # the si_code of a signal that the terminal sent
_MAX_OUTCOME = 4 << 20  # bytes, of which only the pages that are written take memory
_TEND_EVERY = 0.5  # seconds


def run_attempt(attempt: Attempt, tend: Callable[[], int | None] = lambda: None) -> Outcome:
    """Start the processes and see them to their end. It may be called again.

    `tend` is called twice a second, and may return one of the orders in signals.py.
    From the first call on this process's signals stay blocked, and one that comes between attempts goes to the next.
    If Ctrl-C ended the job, this raises KeyboardInterrupt.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = {*_AWAITED, signals.WARNING} if attempt.heeds_warning else _AWAITED
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if attempt.gauges:
        attempt.gauges.values[ENDING] = 0
    process_tree.adopt_orphans()
    lifeline, to_keeper = os.pipe()
    from_ranks, to_owner = socket.socketpair()
    shared = mmap.mmap(-1, _MAX_OUTCOME)  # unlike a pipe, this cannot make the keeper wait
    sys.stdout.flush()
    gc.freeze()  # the collector would otherwise copy the pages that both processes share
    keeper = os.fork()
    if keeper == 0:
        os.close(to_keeper)
        from_ranks.close()
        _be_keeper(attempt, lifeline, to_owner, shared)
    os.close(lifeline)
    to_owner.close()
    witness = signals.Witness()  # it must be there before any rank runs
    with from_ranks:
        signals.answer_check_ins(from_ranks)

    status, interrupted, came = _relay_signals(keeper, to_keeper, witness, awaited, tend)
    os.close(to_keeper)
    process_tree.kill_descendants()
    if status < 0:  # the keeper was killed before it could
        attempt.processes_gone()
    if interrupted and status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    outcome = _outcome(status, shared)._replace(signals=tuple(came), typed=interrupted)
    lately = time.monotonic() - max(GRACE_AFTER_SIGNAL, attempt.plan.job.grace or 0)
    if status == 0 and any(came[number] > lately for number in came.keys() & signals.PASSED_ON):
        return outcome._replace(after_signal=True)
    return outcome


def _outcome(status: int, shared: mmap.mmap) -> Outcome:
    if status == 0:
        return Outcome(Ending.SUCCEEDED, 0)
    if status < 0:
        error = GpupinError(f"the job's keeper was killed by signal {-status}, so the job was stopped")
        return Outcome(Ending.STOPPED, 128 - status, error, after_signal=True)
    import pickle  # a job that succeeds does not need it

    outcome: Outcome = pickle.load(shared) if shared[0] else Outcome(Ending.STOPPED, status)
    return outcome


def _be_keeper(attempt: Attempt, lifeline: int, to_owner: socket.socket, shared: mmap.mmap) -> NoReturn:
    outcome = Outcome(Ending.STOPPED, REFUSED)
    try:
        process_tree.adopt_orphans()
        process_tree.rename(KEEPER_NAME)  # `killall -9 gpupin` must leave someone to clear up
        try:
            keeper = Keeper(attempt, lifeline)
            keeper.start(to_owner)
        except GpupinError:
            raise
        except (OSError, RuntimeError, MemoryError) as error:  # a thread that cannot start is a RuntimeError
            raise out_of_resources(error) from None
        to_owner.close()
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
                import pickle

                pickle.dump(outcome, shared)
        finally:
            os._exit(outcome.status)


def _relay_signals(
    keeper: int, to_keeper: int, witness: signals.Witness, awaited: set[int], tend: Callable[[], int | None]
) -> tuple[int, bool, dict[int, float]]:
    """Tell the keeper of signals until it ends. Return its status, whether Ctrl-C was typed, and when each came."""
    interrupted = False
    came: dict[int, float] = {}
    # `sigtimedwait` would need no timer, but it returns garbage if its time runs out while Ctrl-Z has stopped it.
    signal.setitimer(signal.ITIMER_REAL, _TEND_EVERY, _TEND_EVERY)
    while True:
        heard = signal.sigwaitinfo(awaited)
        number = heard.si_signo
        if number == signal.SIGCHLD:
            pid, status = os.waitpid(keeper, os.WNOHANG)
            if pid:
                signal.setitimer(signal.ITIMER_REAL, 0)
                witness.dismiss()
                return os.waitstatus_to_exitcode(status), interrupted, came
            continue
        if number != signal.SIGALRM and signal.getsignal(number) is not signal.SIG_IGN:
            came[signal.SIGTERM if number == signals.STOP else number] = time.monotonic()
        if number == signals.STOP:
            say("stopping the job, as you asked")
        typed = heard.si_code == _FROM_KERNEL and number in (signal.SIGINT, signal.SIGQUIT)
        interrupted |= typed
        with suppress(BrokenPipeError):
            if (news := tend() if number == signal.SIGALRM else number) is not None:
                os.write(to_keeper, bytes([news, signals.HEARD]))
            if typed:
                witness.renew()
            if number in signals.PASSED_ON:
                to_group = typed or witness.also_got(number)
                whom = signals.PASS_BEYOND_GROUP if to_group else signals.PASS_TO_ALL
                os.write(to_keeper, bytes([number, whom]))
