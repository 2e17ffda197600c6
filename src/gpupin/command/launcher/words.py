"""Find the programs and the shell script in a command, behind the likes of `sudo`, `env` and `conda run`."""

import os
import re
from collections.abc import Sequence

from gpupin.command.shell import POSIX_SHELLS, script_of

ENGINES = ("docker", "podman")
APPTAINERS = ("apptainer", "singularity")

_MAX_SCRIPT = 256 * 1024  # characters that are read

_CONDA = "-n --name -p --prefix --cwd"
# The programs that start another. Each has its options that take a value, and how many other words come before the
# program: a time for `timeout`, or `run` for `uv`.
_PREFIXES = {
    "sudo": ("-u --user -g --group -h --host -p --prompt -C -D --chdir -R -T -U -r -t", 0),
    "doas": ("-u -C", 0),
    "env": ("-u --unset -C --chdir", 0),
    "exec": ("-a", 0),
    "nice": ("-n --adjustment", 0),
    "ionice": ("-c --class -n --classdata", 0),
    "chrt": ("", 1),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "flock": ("-w --timeout -E", 1),
    "time": ("-f --format -o --output", 0),
    "timeout": ("-s --signal -k --kill-after", 1),
    "stdbuf": ("-i -o -e", 0),
    "taskset": ("", 1),
    "numactl": ("-N --cpunodebind -m --membind -C --physcpubind -p --preferred -i --interleave", 0),
    "xvfb-run": ("-s --server-args -n --server-num -e -f", 0),
    "uv": ("-w --with -p --python --project --directory --package --extra --group --env-file", 1),
    "pixi": ("-e --environment --manifest-path", 1),
    **dict.fromkeys(("conda", "mamba", "micromamba"), (_CONDA, 1)),
    **dict.fromkeys(("poetry", "pdm", "pipenv", "hatch"), ("", 1)),
}


def program_positions(words: Sequence[str]) -> list[int]:
    """Where the command names a program: first, and then behind each of the likes of `sudo` and `env`."""
    positions, at = [0], 0
    while (name := os.path.basename(words[at])) in _PREFIXES:
        with_value, operands = _PREFIXES[name]
        at += 1
        while at < len(words):
            word = words[at]
            if word.startswith("-"):
                last = word if word.startswith("--") else f"-{word[-1]}"  # `-Eu name` has two options
                at += last in with_value.split() and (last == word or len(word) == 3)
            elif operands:
                operands -= 1
            elif not re.match(r"\w+=", word):
                break
            at += 1
        if at >= len(words):
            break
        positions.append(at)
    return positions


def position_of(programs: Sequence[str], words: Sequence[str]) -> int | None:
    return next((at for at in program_positions(words) if os.path.basename(words[at]) in programs), None)


def shell_text(words: Sequence[str]) -> str:
    """The script that the command gives a shell, with -c or in a file. It is empty for any other command."""
    at = program_positions(words)[-1]
    path, is_shell = words[at], os.path.basename(words[at]) in POSIX_SHELLS
    if is_shell:
        if (script := script_of(words, at)) is None:
            return ""
        if script.is_text:
            return words[script.position][:_MAX_SCRIPT]
        path = words[script.position]
    elif "/" not in path:
        return ""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # reading a pipe would use it up
        return ""
    with open(path, errors="replace") as file:
        first = file.readline(200)
        return first + file.read(_MAX_SCRIPT) if is_shell or re.match(r"#!.*sh\b", first) else ""
