"""`docker run` and `podman run` as a job's command. A daemon starts the container, so it inherits nothing of the job.

The container is given its GPUs by UUID where that works, since numbers mean something else inside it. It is given a
name, by which the keeper kills it before the claim ends.
"""

import csv
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from gpupin.base import variables
from gpupin.base.mask import names_uuids
from gpupin.base.text import printable, say
from gpupin.command.launcher.containers import narrowing
from gpupin.command.launcher.containers.engine_options import Option, Run, parse_run
from gpupin.command.launcher.containers.escapes import read_script
from gpupin.command.launcher.keeper.keeper import Attempt
from gpupin.command.launcher.words import ENGINES, position_of, shell_text
from gpupin.gpus.devices.model import Gpu
from gpupin.gpus.placement.plan import Plan, ProcessSpec

_DEVICES = "NVIDIA_VISIBLE_DEVICES"  # which NVIDIA's runtime reads, and CUDA's images set to `all`
_CDI = "nvidia.com/gpu="
_LABEL = "gpupin.container"
_PATIENCE = 30  # seconds, for the engine to answer
_HAS_ENDED = re.compile(
    r"no such (container|object)|no container with|is not running|only kill running", re.I
)


def with_gpus(plan: Plan, env: Mapping[str, str]) -> Plan:
    if len(plan.processes) > 1 and not plan.job.independent and parse_run(plan.job.command):
        say(
            "warning: each rank starts a container of its own, which does not get the rank's variables; for one "
            "container, use `gpupin run docker run IMAGE torchrun ...`"
        )
    return plan._replace(processes=tuple(_with_gpus(process, plan, env) for process in plan.processes))


def _with_gpus(process: ProcessSpec, plan: Plan, env: Mapping[str, str]) -> ProcessSpec:
    if (run := parse_run(process.command)) is None:
        return process
    choices = [option for option in run.options if _is_choice(option)]
    offered = list(process.gpus.values())
    gpus = _chosen(choices, offered, {**env, **process.env})
    added = _device_options(run, gpus, env)
    if any(gpu.under_wsl for gpu in gpus):  # the container sees every GPU, so the job's own mask holds inside
        by_uuid = names_uuids(process.env[variables.MASK])
        mask = ",".join(gpu.uuid if by_uuid else gpu.number for gpu in gpus)
        added.append(_option("--env", f"{variables.MASK}={mask}"))
        added.append(_option("--env", f"{variables.ORDER}={variables.BUS_ORDER}"))
    elif _sees_other_gpus(run):
        added.append(_option("--env", f"{variables.MASK}={','.join(gpu.mask_entry for gpu in gpus)}"))
    elif run.has("--env-host") or any(
        value.partition("=")[0] == variables.MASK for value in run.values("--env")
    ):
        # The host's numbers mean nothing inside. These do, and much code fails on a mask of UUIDs.
        added.append(_option("--env", f"{variables.MASK}={','.join(map(str, range(len(gpus))))}"))
    replaced = f", in place of {_shown(choices)}" if choices else ""
    say(printable(f"added to {run.name} run: {_shown(added)}{replaced}"))
    kept = [option for option in run.options if not _is_choice(option)]
    return process._replace(command=run._replace(options=added + kept).words())


def _option(name: str, value: str) -> Option:
    return Option(name, value, (name, value))


def _shown(options: Sequence[Option]) -> str:
    return shlex.join(word for option in options for word in option.words)


def _is_choice(option: Option) -> bool:
    value = option.value or ""
    sets_gpus = option.name == "--env" and value.partition("=")[0] in (_DEVICES, variables.MASK)
    return sets_gpus or option.name == "--gpus" or (option.name == "--device" and value.startswith(_CDI))


def _gpu_fields(option: Option) -> dict[str, str]:
    """docker reads the value of --gpus as one row of CSV. A bare field is the count."""
    (row,) = csv.reader([(option.value or "").replace("\n", " ")])
    pairs = (field.partition("=") for field in row)
    return {key if equals else "count": value if equals else key for key, equals, value in pairs}


def _chosen(choices: Sequence[Option], offered: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """The devices that the options ask for, narrowed by the container's mask if it has one."""
    devices: dict[Gpu, None] | None = None
    mask: tuple[str, str] | None = None
    for option in choices:
        setting, value = _shown([option]), option.value or ""
        name, equals, text = value.partition("=")
        if option.name == "--env" and name == variables.MASK:
            mask = (text, setting) if equals else None  # without a value, it passes on the job's own
            continue
        if option.name == "--gpus":
            found = _of_gpus_option(option, offered, setting)
        else:
            found = narrowing.named(
                text if equals else env.get(name, "all"), offered, setting, by_place=False
            )
        devices = {**(devices or {}), **dict.fromkeys(found)}
    gpus = offered if devices is None else list(devices)
    return narrowing.named(mask[0], gpus, mask[1], by_place=True) if mask else gpus


def _of_gpus_option(option: Option, offered: list[Gpu], setting: str) -> list[Gpu]:
    fields = _gpu_fields(option)
    if "device" in fields:
        # Without its inner quotes, `device=2,3` is the GPU 2 and a count of 3, which docker refuses.
        choice = ",".join(filter(None, (fields["device"], fields.get("count"))))
        return narrowing.named(choice, offered, setting, by_place=False)
    wanted = fields.get("count", "1")
    if re.fullmatch(r"[0-9]{1,4}", wanted):
        return narrowing.first(int(wanted), offered, setting)
    return narrowing.named("all" if wanted == "-1" else wanted, offered, setting, by_place=False)


def _device_options(run: Run, gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Option]:
    """They take the form that the user's own options have, since that is the one known to work on this machine."""
    names = list(dict.fromkeys(map(_toolkit_name, gpus)))
    if not gpus:
        return [_option("--env", f"{_DEVICES}=void")]
    if _is_podman(run.program, env) or any(device.startswith(_CDI) for device in run.values("--device")):
        return [_option("--device", _CDI + name) for name in names]
    if "nvidia" in run.values("--runtime") and not run.values("--gpus"):
        return [_option("--env", f"{_DEVICES}={','.join(names)}")]
    given = [_gpu_fields(option) for option in run.options if option.name == "--gpus"]
    fields = {
        key: value for fields in given for key, value in fields.items() if key not in ("count", "device")
    }
    fields = {"count" if names == ["all"] else "device": ",".join(names), **fields}
    quoted = (f'"{key}={value}"' if "," in value else f"{key}={value}" for key, value in fields.items())
    return [_option("--gpus", ",".join(quoted))]


def _toolkit_name(gpu: Gpu) -> str:
    """NVIDIA's container toolkit has only the device `all` under WSL, and takes no UUID on a Jetson with one GPU."""
    if gpu.under_wsl:
        return "all"
    return gpu.number if gpu.integrated else gpu.mask_entry


def _is_podman(program: str, env: Mapping[str, str]) -> bool:
    """Red Hat's `docker` is a link to podman, or a script that runs it."""
    path = os.path.realpath(shutil.which(program, path=env.get("PATH")) or program)
    if "podman" in (os.path.basename(program), os.path.basename(path)):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return re.search(rb"(?m)^exec \S*podman ", file.read(1000)) is not None


def _sees_other_gpus(run: Run) -> bool:
    paths = run.values("--device") + run.values("--volume") + run.values("--mount")
    return run.has("--privileged") or any(
        re.search(r"(^|=)/dev(/?[:,]|/nvidia\d|/?$)", path) for path in paths
    )


def start_podman(attempt: Attempt) -> None:
    """Rootless podman's first call leaves a process that holds the namespaces of all the user's containers.

    It is started here, outside the job, which would otherwise wait for that process or kill it.
    """
    words = attempt.plan.job.command
    commands = [words, *read_script(shell_text(words))[0]]
    programs = {command[at] for command in commands if (at := position_of(ENGINES, command)) is not None}
    for program in programs:
        if _is_podman(program, attempt.env):
            with suppress(OSError, subprocess.TimeoutExpired):
                silent = subprocess.DEVNULL
                command = [program, "unshare", "true"]
                subprocess.run(
                    command, env=attempt.env, stdin=silent, stdout=silent, stderr=silent, timeout=_PATIENCE
                )


def ending_with(attempt: Attempt) -> Attempt:
    """Name the attempt's containers, and kill them as soon as its processes are gone."""
    processes, running = [], []
    for process in attempt.plan.processes:
        run = parse_run(process.command)
        if run and not run.has("--detach"):  # only a job without GPUs may have that option
            mark = f"gpupin-{os.urandom(6).hex()}"
            added = (
                _option("--label", f"{_LABEL}={mark}") if run.values("--name") else _option("--name", mark)
            )
            say(f"added to {run.name} run: {_shown([added])}, to end the container with the job")
            process = process._replace(command=run._replace(options=[added, *run.options]).words())
            running.append((run, mark))
        processes.append(process)

    @cache  # the keeper calls it twice
    def end_containers() -> None:
        for run, mark in running:
            _kill(run, mark, attempt.env)
        attempt.processes_gone()

    return attempt._replace(
        plan=attempt.plan._replace(processes=tuple(processes)), processes_gone=end_containers
    )


def _kill(run: Run, mark: str, env: Mapping[str, str]) -> None:
    def ask(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*run.engine, *words],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )

    name = [mark, *run.values("--name")][-1]
    try:
        if name != mark:
            # If the user's name was taken, the job has failed, and the container of that name is somebody else's.
            label = ask(
                "inspect", "--format", f'label={{{{index .Config.Labels "{_LABEL}"}}}}', name
            ).stdout.strip()
            if label.startswith("label=") and label != f"label={mark}":
                return
        answer = ask("kill", name)
        complaint = answer.stderr.strip() if answer.returncode else ""
    except (OSError, subprocess.TimeoutExpired) as error:
        complaint = str(error)
    if complaint and not _HAS_ENDED.search(complaint):
        say(printable(f"warning: the container {name} may still be running: {complaint}", 400))
