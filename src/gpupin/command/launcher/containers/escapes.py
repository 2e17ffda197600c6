"""Find, in a command or its shell script, what would carry on without the job's claim or without its mask."""

import os
import re
from collections.abc import Iterator, Sequence

from gpupin.base import variables
from gpupin.base.errors import bad_usage
from gpupin.command.launcher.containers.engine_options import parse_run
from gpupin.command.launcher.words import ENGINES, position_of
from gpupin.command.shell import parse, text_of

_DETACH = "to leave a job running, use `gpupin run -d`"
_PASS_IT_ON = (
    """pass it on, as in --gpus "\\"device=$CUDA_VISIBLE_DEVICES\\"", or put `gpupin run` right before it"""
)
_CONTAINER_TOOLS = (*ENGINES, "nerdctl", "docker-compose", "podman-compose")
_STARTS_WORK = {"run", "exec", "start", "create", "up"}
_NOT_WORDS = ("variable_assignment", "redirect")


def find_escapes(words: Sequence[str], script: str) -> list[str]:
    if (run := parse_run(words)) and run.has("--detach"):
        raise bad_usage(
            f"with -d, {run.name} returns at once, so the container would use the GPUs after the job and its claim",
            f"gpupin run -d {run.name} run ..., without {run.name}'s own -d",
        )
    commands, assignments = read_script(script)
    # The mask itself, and each variable that the script makes from it.
    carriers = [variables.MASK]
    for name, value in assignments:
        if _uses(carriers, value):
            carriers.append(name)
    found = list(_of_command(words, carriers, is_rewritten=True))
    for command in commands:
        found += _of_command(command, carriers)
    return list(dict.fromkeys(found))


def read_script(script: str) -> tuple[list[list[str]], list[tuple[str, str]]]:
    """The words of each simple command, and the name and value of each assignment, as they are written."""
    commands, assignments = [], []
    pending = [parse(script)] if script else []
    while pending:
        node = pending.pop()
        pending += reversed(node.named_children)
        if node.type == "command":
            parts = (child for child in node.named_children if not child.type.endswith(_NOT_WORDS))
            commands.append([text_of(part).strip("\"'") for part in parts])
        elif node.type == "variable_assignment":
            name, _, value = text_of(node).partition("=")
            assignments.append((name.rstrip("+"), value))
    return [command for command in commands if command], assignments


def _uses(names: Sequence[str], text: str) -> bool:
    return any(name in names for name in re.findall(r"\$\{?(\w+)", text))


def _of_command(
    words: Sequence[str], carriers: Sequence[str], *, is_rewritten: bool = False
) -> Iterator[str]:
    """rewriting.py rewrites a `docker run` that is the job's command itself."""
    if (at := position_of(("tmux", "screen"), words)) is not None and _leaves_the_job(words[at:]):
        yield (
            f"warning: {os.path.basename(words[at])} runs its work outside the job, so that work loses the claim, "
            f"and may be stopped or get other GPUs; {_DETACH}"
        )
    elif (at := position_of(_CONTAINER_TOOLS, words)) is not None:
        name, run = os.path.basename(words[at]), parse_run(words)
        passes_mask = variables.MASK in words or _uses(carriers, " ".join(words))
        if _STARTS_WORK.intersection(words[at:]) and not (run if is_rewritten else passes_mask):
            cure = f"; {_PASS_IT_ON}" if run else ""
            yield f"warning: {name} does not inherit the mask here, so the container may use other GPUs{cure}"


def _leaves_the_job(words: Sequence[str]) -> bool:
    name, arguments = os.path.basename(words[0]), set(words[1:])
    if name == "screen":  # each new session has a server of its own, which stays in the job
        return "-X" in arguments
    only_asks = {"ls", "list-sessions", "has-session", "kill-session", "-V"}
    return arguments.isdisjoint(only_asks)
