"""The hooks on the TCPStore through which ranks find each other in `init_process_group`."""

from __future__ import annotations

import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from gpupin.base import addresses, versions
from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking import channel, torch_compat
from gpupin.in_job.hooking.failures import report_failure
from gpupin.in_job.hooking.patching import around, before

_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_POSITIONAL = ("host_name", "port", "world_size", "is_master", "timeout")  # TCPStore's first parameters
_WATCH_FOR = 2.0  # seconds for which a rank watches for rank 0, before torch's own retries take over
_AT_ONCE = 1.0  # seconds. A store that fails sooner has refused its arguments, and has not timed out


def listen_on_own_address(job: JobInfo) -> None:
    """Hand rank 0's store a socket. By itself the store listens on every address, and asks for no password."""
    rendezvous = torch_compat.rendezvous_module()
    if rendezvous is None or not _takes_a_socket():
        return

    @around(rendezvous, "TCPStore")
    def make_store(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args), **kwargs)
        port = given.get("port")
        # Any other store may serve other machines, even if its master calls itself `localhost`.
        is_the_jobs = bool(port) and port == job.port
        is_local = given.get("host_name") in _LOOPBACK_NAMES and (is_the_jobs or _is_on_one_machine())
        if given.get("is_master") and (is_local or (is_the_jobs and job.is_rank)):
            return _serve(original, args, kwargs, one_machine=job.nodes == 1)
        if is_local and port:
            _wait_for_listener(port)
        return original(*args, **kwargs)


def keep_lone_torchrun_local(job: JobInfo) -> None:
    """In a torchrun that has one node, do the same for its own stores, and keep its workers' gloo on loopback."""
    if not _takes_a_socket():
        return

    def init_store(original: Any, store: Any, *args: Any, **kwargs: Any) -> Any:
        if dict(zip(_POSITIONAL, args), **kwargs).get("is_master"):
            return _serve(partial(original, store), args, kwargs, one_machine=True)
        return original(store, *args, **kwargs)

    @before(*torch_compat.elastic_launcher(), hook="loopback")
    def look_at_nodes(arguments: dict[str, Any]) -> None:
        config = arguments["config"]
        if config.max_nodes == 1:
            config.local_addr = config.local_addr or _LOOPBACK_NAMES[0]
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            around(sys.modules["torch"].distributed.TCPStore, "__init__")(init_store)


def _takes_a_socket() -> bool:
    return not versions.LOOPBACK.shortfall(sys.version_info[:2], torch_compat.release())


def _is_on_one_machine() -> bool:
    """Whether this is a rank of a torchrun, or of a `gpupin launch`, that has one node."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("GROUP_WORLD_SIZE") == "1"


def _serve(make: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, one_machine: bool) -> Any:
    """Make the master's store, on a socket of ours if its address is known."""
    given = dict(zip(_POSITIONAL, args), **kwargs)
    listener = None
    if "master_listen_fd" not in given:
        with suppress(OSError, KeyError, TypeError, OverflowError):
            address = addresses.own_address(given["host_name"], one_machine=one_machine)
            listener = addresses.listen(address, given["port"]) if address else None
    if listener is None:  # torch shares a store that it has on that port already, or reports the clash
        return make(*args, **kwargs)
    with listener:
        start, port = time.monotonic(), listener.getsockname()[1]  # the store may have asked for port 0
        options = torch_compat.with_listener(kwargs, listener.dup().detach())
        try:
            if "port" in options:
                return make(*args, **{**options, "port": port})
            return make(args[0], port, *args[2:], **options)
        except Exception as error:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # torch may have left its copy open
            if time.monotonic() - start > _AT_ONCE:
                raise
            refusal = error
    store = make(*args, **kwargs)
    report_failure("loopback", refusal)
    return store


def _wait_for_listener(port: int) -> None:
    """Wait for rank 0. If a rank connects too early, torch sleeps for half a second or more before it tries again."""
    deadline = time.monotonic() + _WATCH_FOR
    # The bind fails once rank 0 listens, and until then it does not hinder rank 0's own bind.
    with suppress(OSError, TypeError, OverflowError):
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((_LOOPBACK_NAMES[0], port))
            time.sleep(0.005)


def limit_wait_for_peers(job: JobInfo) -> None:
    """Shorten the wait for the other nodes, and say what is likely wrong. torch sets its own timeout again later."""
    rendezvous = torch_compat.rendezvous_module()
    if rendezvous is None:
        return

    @around(rendezvous, "TCPStore")
    def make_store(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args), **kwargs)
        if not isinstance(given.get("timeout"), timedelta):
            report_failure("peer timeout", TypeError("torch gave its store no timeout"))
            return original(*args, **kwargs)
        limit = min(given["timeout"], timedelta(seconds=job.peer_timeout))
        if "timeout" in kwargs:
            kwargs["timeout"] = limit
        else:
            args = tuple(limit if arg is given["timeout"] else arg for arg in args)
        deadline = time.monotonic() + limit.total_seconds()
        try:
            store = original(*args, **kwargs)
        except (RuntimeError, TimeoutError) as error:
            if not torch_compat.is_timeout(error):
                raise
            _stop_waiting(job, given, limit, str(error).splitlines()[:1])
        if time.monotonic() > deadline and given.get("is_master") and torch_compat.store_times_out_silently():
            _stop_waiting(job, given, limit, [])
        return store


def _stop_waiting(job: JobInfo, given: dict[str, Any], limit: timedelta, torch_said: list[str]) -> NoReturn:
    address = f"{given.get('host_name')}:{given.get('port')}"
    if given.get("is_master"):
        summary = f"not all {given.get('world_size')} ranks came to {address}"
        cause = "a node has not started, cannot reach that address, or has another number of GPUs"
    else:
        summary = f"rank {job.rank} could not reach rank 0 at {address}"
        cause = "node 0 has not started, its name leads elsewhere from here, or a firewall blocks the port"
    channel.stop(
        f"{summary} within {limit.total_seconds():g}s",
        [*torch_said, f"most likely {cause}"],
        ["a longer --peer-timeout, if a node is only slow to start"],
    )
