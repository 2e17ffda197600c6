"""Get what a job needs on this machine, and plan its processes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from gpupin.base.text import printable, say
from gpupin.base.units import format_duration
from gpupin.command.launcher import command
from gpupin.command.launcher.containers import rewriting
from gpupin.command.launcher.owner import host
from gpupin.gpus.claims.folder import Hold
from gpupin.gpus.cluster.batch import read_batch
from gpupin.gpus.cluster.task_group import LOOPBACK
from gpupin.gpus.cluster.torchrun import Rank, current_rank
from gpupin.gpus.devices.model import Machine, bus_order
from gpupin.gpus.placement.acquire import Acquired, Queueing, acquire
from gpupin.gpus.placement.plan import JobSpec, Plan, Resources, plan_ranks, plan_run
from gpupin.gpus.placement.rank_layout import RankSlot, ranks_of_node
from gpupin.gpus.placement.request import Request
from gpupin.gpus.placement.tasks import acquire_for_task


@contextmanager
def planned(
    job: JobSpec,
    request: Request | None,
    env: Mapping[str, str],
    *,
    dry_run: bool = False,
    queueing: Queueing | None = None,
) -> Iterator[tuple[Plan, Hold | None]]:
    """Yield the plan, and hold its GPUs and port until the block ends. Without a request, the job gets no GPUs."""
    program, group, is_rank = command.program_name(job.command), job.group, bool(current_rank(env))
    is_shell = command.is_shell(job.command)
    claim = partial(acquire, env=env, run_id=job.run_id, program=program, dry_run=dry_run)
    claim = partial(claim, shell=is_shell, queueing=queueing)
    for warning in rewriting.warnings(job.command) if request else ():
        say(printable(warning))
    if (batch := read_batch(env)) and batch.restarts and batch.overlap and not dry_run:
        say(
            f"waiting {format_duration(batch.overlap)}, since the pod before this one may still be saving its work"
        )
        time.sleep(batch.overlap)
    slots: list[RankSlot] = []
    with ExitStack() as held:
        if request is None:
            acquired = Acquired((), Machine(()), None)
        elif group:
            acquired, slots = acquire_for_task(request, group, env, claim, is_rank=is_rank)
        else:
            acquired = claim(request)
        if acquired.hold:
            held.callback(acquired.hold.release)
        if request:
            for notice in command.notices(job.command, env):
                say(printable(notice))

        port = held.enter_context(host.reserve_port()).getsockname()[1]
        given = Resources(acquired.gpus, acquired.machine, acquired.claims, port, host.usable_cores())
        given = given._replace(is_shell=is_shell)
        if not job.as_ranks:
            yield plan_run(job, given, env), acquired.hold
            return
        task = group.task if group else Rank(0, 0, 1, 1, 0, 1, LOOPBACK, port)
        if not slots and group and (is_rank or not group.one_for_each_node):
            slots = [RankSlot(task, task.local_rank)]
        slots = slots or ranks_of_node(task, [job.ranks or len(given.gpus) or 1] * task.nodes)
        if len(slots) > 1:
            command.check_for_several_ranks(job.command)
        # With --retries or --stall, the nodes meet before each attempt instead.
        if group and group.started_apart and not (dry_run or job.independent or job.retries or job.stall):
            from gpupin.command.launcher.owner.peers import Peers

            if queueing:
                queueing.queued()  # so that --detach returns, and the user can start the next node
            master = Peers(task, job.peer_timeout, job.run_id).meet().master_addr
            slots = [slot._replace(rank=slot.rank._replace(master_addr=master)) for slot in slots]
        if task.local_world_size == 1:  # some NCCL releases go wrong in any order but the ascending one
            given = given._replace(gpus=bus_order(given.gpus))
        if task.nodes > 1:
            given = given._replace(interface=host.network_interface(task.master_addr))
        yield plan_ranks(job, slots, given, env), acquired.hold
