"""The user's command: which program it means, and what can be told about it before it starts."""

import importlib.util
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpupin.base.errors import (
    LIMIT_ERRORS,
    NOT_EXECUTABLE,
    NOT_FOUND,
    GpupinError,
    bad_usage,
    out_of_resources,
)
from gpupin.command.launcher.words import program_positions
from gpupin.command.shell import SHELLS, script_of
from gpupin.gpus.placement.plan import has_placeholder

# This command, on any machine that shares its installation. A plain `python -m` would import from the current folder,
# where a project may have its own `signal.py`. Python 3.11 added -P against that.
if sys.version_info >= (3, 11):
    GPUPIN = (sys.executable, "-P", "-m", "gpupin")
else:
    _START = "import sys; del sys.path[0]; from gpupin.command.cli.main import main; sys.exit(main())"
    GPUPIN = (sys.executable, "-c", _START)

_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "deepspeed",
    "mpirun",
    "mpiexec",
}
# Programs that start another, whose name says more about the job; and the words that may come before that name.
_WRAPPERS = {
    *SHELLS,
    *("sudo", "env", "nice", "nohup", "time", "timeout", "stdbuf", "taskset", "numactl", "xvfb-run"),
    *("python", "uv", "uvx", "poetry", "pdm", "pipenv", "pixi", "hatch", "conda", "mamba", "micromamba"),
    *("torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec"),
}
_NO_PROGRAM = r"run|launch|[\d.]+[smhd]?"
_MASK_OVERRIDES = {
    "deepspeed": ("--num_gpus", "--include", "--exclude"),
    "accelerate": ("--gpu_ids", "--gpu-ids"),
}


def resolve(words: Sequence[str], env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the full command. It fails as a shell would, so that a typo does not wait in the queue first."""
    first = words[0]
    if first == "-m":
        if len(words) < 2:
            raise bad_usage("-m needs the name of a module")
        return (active_python(env), *words)
    if first.endswith(".py") and (os.path.isfile(first) or has_placeholder(first)):
        return (active_python(env), *words)
    if not has_placeholder(first) and not _which(first, env):
        exists = "/" in first and os.path.exists(first)
        raise cannot_start(first, PermissionError(0, "Permission denied") if exists else FileNotFoundError())
    return tuple(words)


def replace_process(words: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would hand that on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], list(words), env)
    except OSError as error:
        raise cannot_start(words[0], error) from None


def cannot_start(program: str, error: OSError) -> GpupinError:
    if error.errno in LIMIT_ERRORS:
        return out_of_resources(error)
    fixes = []
    if os.path.isfile(program):
        path = program if "/" in program else f"./{program}"
        fixes.append(path if path != program and os.access(path, os.X_OK) else f"bash {program}")
    elif " " in program:
        fixes.append("the command without quotes around it, or bash -c '...'")
    elif re.match(r"\w+=", program):
        fixes.append(f"env {program} ..., or set the variable before gpupin")
    if isinstance(error, FileNotFoundError) and _which(program, os.environ):
        summary = f"{program}: the interpreter on its first line is missing, or the line ends in CRLF"
        return GpupinError(summary, status=NOT_EXECUTABLE)
    if isinstance(error, FileNotFoundError):
        fault = "no such file" if "/" in program or program.endswith(".py") else "command not found"
        return GpupinError(f"{program[:200]}: {fault}", fixes=fixes, status=NOT_FOUND)
    return GpupinError(
        f"{program[:200]}: cannot be run: {error.strerror}", fixes=fixes, status=NOT_EXECUTABLE
    )


def active_python(env: Mapping[str, str]) -> str:
    """The Python for `train.py`. gpupin's own may be the wrong one: pipx installs it apart from torch."""
    # conda's base environment is active in every shell without anyone having chosen it.
    conda = env.get("CONDA_PREFIX") if env.get("CONDA_DEFAULT_ENV") != "base" else None
    for prefix in (env.get("VIRTUAL_ENV"), conda):
        if prefix and os.access(python := os.path.join(prefix, "bin", "python"), os.X_OK):
            return python
    if importlib.util.find_spec("torch"):
        return sys.executable
    return _which("python", env) or _which("python3", env) or sys.executable


def _which(program: str, env: Mapping[str, str]) -> str | None:
    """As `shutil.which`, whose module would load three compression libraries into every launch."""
    paths = (
        [program] if "/" in program else [os.path.join(folder, program) for folder in os.get_exec_path(env)]
    )
    return next((path for path in paths if os.access(path, os.X_OK) and not os.path.isdir(path)), None)


def program_name(words: Sequence[str]) -> str:
    """What to call the job in a claim. Other arguments are left out, as they may hold secrets."""
    first, *arguments = words
    name = os.path.basename(first)
    if not _is_wrapper(name):
        return name[:100]
    for index, word in enumerate(arguments):
        before = arguments[index - 1] if index else ""
        if re.fullmatch(r"-[a-z]*c", word):  # a program's text follows
            break
        if before == "-m":
            return word[:100]
        if word.startswith("-") or "=" in word or re.fullmatch(_NO_PROGRAM, word):
            continue
        # Any other word after an option may be that option's value.
        is_program = word.endswith((".py", ".sh")) or _is_wrapper(word)
        if is_program or not before.startswith("-") or before == "--" or "=" in before:
            return program_name(arguments[index:])
    return name[:100]


def _is_wrapper(program: str) -> bool:
    return os.path.basename(program).rstrip("0123456789.") in _WRAPPERS


def is_shell(words: Sequence[str]) -> bool:
    """Whether the command is a shell for its user to type in, and not one that runs a script."""
    options = all(word.startswith("-") and not re.fullmatch(r"-[a-z]*c", word) for word in words[1:])
    return options and os.path.basename(words[0]) in SHELLS


def _program(words: Sequence[str]) -> list[str]:
    """The words from the script or module on, where an interpreter comes first."""
    rest = list(words)
    if len(rest) > 1 and re.fullmatch(r"python[\d.]*|bash|sh|sudo", os.path.basename(rest[0])):
        rest = rest[1:]
    while len(rest) > 1 and rest[0].startswith("-"):
        rest = [words[0]] if rest[0] == "-c" else rest[1:]
    return [os.path.basename(rest[0]), *rest[1:]]


def check_verb(words: Sequence[str]) -> None:
    """Refuse to start a launcher once for each GPU."""
    program, *arguments = _program(words)
    if program in _LAUNCHERS or (program == "accelerate" and arguments[:1] == ["launch"]):
        raise bad_usage(
            f"{program} starts its own workers, and `gpupin launch` would start it once for each GPU",
            f"gpupin run ... -- {f'python -m {program}' if '.' in program else program} ...",
            f"gpupin launch ... train.py, without {program}",
        )


def reads_program_from_stdin(words: Sequence[str]) -> bool:
    """Whether the command is a Python or a shell that is given no program in its arguments."""
    at = program_positions(words)[-1]
    program, arguments = os.path.basename(words[at]), words[at + 1 :]
    if program in SHELLS:
        script = script_of(words, at)
        options = words[at + 1 : script.position] if script else arguments
        if (script and script.is_text) or "--version" in options or "--help" in options:
            return False
        reads_anyway = any(re.fullmatch(r"-[a-z]*s[a-z]*", option) for option in options)
        return script is None or reads_anyway or words[script.position] == "/dev/stdin"
    if not re.fullmatch(r"python[\d.]*", program):
        return False
    remaining = iter(arguments)
    for word in remaining:
        if word in ("-", "/dev/stdin"):
            break
        if word in ("-W", "-X"):  # these take a value
            next(remaining, None)
        elif not word.startswith("-") or re.match(r"-[A-Za-z]*[cm]|-V|-h|--version|--help", word):
            return False
    return True


def check_for_several_ranks(words: Sequence[str]) -> None:
    """Only the first rank gets stdin. If the program came from there, the others would do nothing and exit with 0."""
    if reads_program_from_stdin(words):
        program = os.path.basename(words[program_positions(words)[-1]])
        raise bad_usage(
            f"{program} reads its program from stdin, which only one rank gets", "put the program in a file"
        )


def notices(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Ways in which this command may get past the mask."""
    program, *arguments = _program(words)
    found = []
    flags = [word for word in arguments if word.startswith(_MASK_OVERRIDES.get(program, ()))]
    if flags:
        found.append(f"{program} discards the mask when it is given {flags[0]}; leave that out")
    if env.get("MUJOCO_GL") == "egl" and "MUJOCO_EGL_DEVICE_ID" not in env:
        found.append("EGL ignores the mask and has its own order, so MuJoCo may render on another GPU")
    return found
