"""Start a command so that it cannot change the files that are there, whichever of its processes tries."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import IO, Any

from gpupin.base.errors import GpupinError
from gpupin.command.verify import landlock, overlay
from gpupin.gpus.claims.folder import Folder, claims_path

ALLOW_WRITES = "--allow-writes, which lets the script change your files, in each of its runs"


class Protection(Enum):
    OVERLAY = "an overlay in a mount namespace"
    LANDLOCK = "Landlock"
    NONE = "nothing"


def start(
    command: Sequence[str],
    env: Mapping[str, str],
    output: IO[bytes],
    own: Path,
    scratch: Path,
    *,
    protect: bool,
) -> tuple["subprocess.Popen[bytes]", Protection]:
    """The command may write for real only in the folder `own`. `scratch` is an empty folder, to be removed after it."""
    popen: Any = partial(subprocess.Popen, command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    if not protect:
        return popen(env=env), Protection.NONE
    shared, reasons = [own, *_claims_folder(env)], []
    for protection, prepare in ((Protection.OVERLAY, _overlay), (Protection.LANDLOCK, _landlock)):
        (folder := scratch / protection.name).mkdir()
        enter, changes = prepare(folder, shared, [*command, *env.values()])
        with (scratch / "reason").open("w+") as reason:
            try:
                return popen(
                    env={**env, **changes}, preexec_fn=partial(_reporting, enter, reason)
                ), protection
            except subprocess.SubprocessError:
                reasons.append(f"{protection.value}: {Path(reason.name).read_text()}")
    raise GpupinError("this machine cannot keep the script from changing your files", reasons, [ALLOW_WRITES])


def _reporting(enter: Callable[[], None], reason: IO[str]) -> None:
    """subprocess does not tell what went wrong between fork and exec."""
    try:
        enter()
    except OSError as error:
        print(error.strerror, end="", file=reason, flush=True)
        raise


def _overlay(scratch: Path, shared: list[Path], words: Sequence[str]) -> tuple[Any, dict[str, str]]:
    # Looking a path up also makes the automounter mount it, which it will not do for the namespace.
    named = {*words, *(word.partition("=")[2] for word in words), os.path.expanduser("~/.cache"), "/var/tmp"}
    places = [Path(os.path.realpath(word)) for word in named if "/" in word and "\n" not in word]
    return partial(overlay.enter, scratch, shared, places), {}


def _landlock(scratch: Path, shared: list[Path], words: Sequence[str]) -> tuple[Any, dict[str, str]]:
    writable, changes = (
        [*shared, scratch],
        {"TMPDIR": str(scratch), "TRITON_CACHE_DIR": str(scratch / "triton")},
    )
    files = (
        os.path.join(folder, name) for folder, _, names in os.walk(landlock.SHARED_MEMORY) for name in names
    )
    if landlock.SHARED_MEMORY.is_dir() and not any(os.access(file, os.W_OK) for file in files):
        writable.append(landlock.SHARED_MEMORY)
    else:
        changes["NCCL_SHM_DISABLE"] = "1"
    return partial(landlock.enter, writable), changes


def _claims_folder(env: Mapping[str, str]) -> list[Path]:
    """Other jobs must see this one's claim. If the folder holds other files too, the claim's sockets have to do."""
    with suppress(OSError):
        Folder(path := claims_path(env), create=True).close()
        if all(name.endswith(".claim") for name in os.listdir(path)):
            return [Path(path).resolve()]
    return []
