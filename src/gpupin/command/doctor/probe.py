"""What the doctor asks of torch. It runs as a script in a child, since torch may be broken, or hang."""

from __future__ import annotations  # the user's Python may be older than gpupin's

import ctypes
import json
import os
import signal
import sys
import sysconfig
import warnings
from typing import Any

_PATIENCE = 60  # seconds for one library


def _facts(torch: Any) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
        built_for = torch.cuda.get_arch_list() if available else []
    return {
        "python": sys.version.split()[0],
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "available": available,
        "distributed": hasattr(torch, "distributed") and bool(torch.distributed.is_available()),
        "architectures": built_for,
        "warnings": [str(warning.message) for warning in heard],
        "executable": sys.executable,
        "path": [os.path.abspath(entry) for entry in sys.path],
        "folder": os.path.dirname(torch.__file__),
        "python headers": sysconfig.get_paths()["include"],
    }


def _load(_torch: Any) -> dict[str, str]:
    with open(os.environ["DOCTOR_LIBRARIES"]) as listing:
        return {path: _loader_error(path) for path in json.load(listing)}


def _loader_error(path: str) -> str:
    """Load a library in a process of its own, since it may crash, or clash with another."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(_PATIENCE)
            ctypes.CDLL(path, os.RTLD_NOW)
        except Exception as error:
            os.write(writer, str(error).encode(errors="replace")[:1000])
        finally:
            os._exit(0)
    os.close(writer)
    status = os.waitpid(pid, 0)[1]
    with open(reader, errors="replace") as message:
        return "it crashed or hung" if status else message.read()


def _sum(torch: Any) -> None:
    total = torch.arange(1000, device="cuda").sum().item()
    if total != 499500:
        sys.exit(f"the sum came out as {total}, not 499500")


def _all_reduce(torch: Any) -> None:
    rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")
    values = torch.full((1 << 20,), rank + 1.0, device="cuda")
    torch.distributed.all_reduce(values)
    if not (values == size * (size + 1) / 2).all():
        sys.exit("the all-reduce gave wrong values")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # As for the user's own scripts, a torch.py in the working folder wins; this folder's files must not.
    sys.path[:] = [os.getcwd(), *(entry for entry in sys.path if entry != os.path.dirname(__file__))]
    module = __import__("torch")
    print("torch is imported", flush=True)
    tasks: dict[str, Any] = {"facts": _facts, "load": _load, "sum": _sum, "all-reduce": _all_reduce}
    print(f"\nanswer: {json.dumps(tasks[sys.argv[1]](module))}")
