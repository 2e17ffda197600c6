"""A claim, and its form on disk.

Several releases of gpupin may share a machine, so a later release may add keys but must never change these.
"""

import json
from typing import Any, NamedTuple

VERSION = 1


class Claim(NamedTuple):
    """A job's hold on GPUs. With `waiting` it is a ticket instead: a place in the queue for `count` of the GPUs."""

    id: str
    gpus: tuple[str, ...]  # UUIDs
    memory: int | None = None  # bytes on each GPU for a job that shares; None for a job that runs alone
    waiting: bool = False
    count: int = 0  # type: ignore[assignment]
    parents: tuple[str, ...] = ()  # the ids of the claims of the jobs that this job runs inside
    beside: tuple[int, ...] = ()  # the pids that were already computing on the GPUs when the job claimed them
    since: float = 0
    pid: int = 0
    pid_space: str = ""
    run_id: str | None = None
    program: str | None = None
    served: float = 0  # when the job got its GPUs; for a ticket, when its user last got any
    runs: int = 1  # for a sweep's ticket, how many runs it stands for
    shell: bool = False  # the job is an interactive shell, whose user may join it
    # These two are not part of the text: they come from the file's status.
    uid: int = 0
    touched: float = 0


_SCALARS: dict[str, tuple[type, ...]] = {
    "memory": (int,),
    "waiting": (bool,),
    "count": (int,),
    "since": (int, float),
    "pid": (int,),
    "pid_space": (str,),
    "run_id": (str,),
    "program": (str,),
}
# These are written only where they differ from the default, because a longer text takes more sockets.
_OPTIONAL: dict[str, tuple[type, ...]] = {
    "served": (int, float),
    "runs": (int,),
    "shell": (bool,),
}


def encode(claim: Claim) -> bytes:
    fields = {key: getattr(claim, key) for key in ("gpus", "parents", "beside", *_SCALARS)}
    fields |= {
        key: getattr(claim, key) for key in _OPTIONAL if getattr(claim, key) != Claim._field_defaults[key]
    }
    return json.dumps({"version": VERSION, **fields}, separators=(",", ":")).encode()


def decode(data: bytes, id: str, uid: int, touched: float) -> Claim | None:
    """Return None if the data is not a claim. A bad value takes its default, so in doubt the GPUs are held whole."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or "version" not in fields or not _items(fields.get("gpus"), str):
        return None
    scalars = {
        key: fields[key] for key, types in (_SCALARS | _OPTIONAL).items() if _sound(fields.get(key), types)
    }
    lists = {"parents": _items(fields.get("parents"), str), "beside": _items(fields.get("beside"), int)}
    return Claim(id, _items(fields["gpus"], str), uid=uid, touched=touched, **lists, **scalars)


def _items(value: Any, kind: type) -> Any:
    return tuple(item for item in value if isinstance(item, kind)) if isinstance(value, list) else ()


def _sound(value: Any, types: tuple[type, ...]) -> bool:
    return type(value) in types and (isinstance(value, str) or 0 < value < 1 << 62)
