"""Apptainer and Singularity show a container every GPU, and with --cleanenv they drop the mask.

A variable with the prefix APPTAINERENV_ or SINGULARITYENV_ is set in the container in any case.
"""

import re
from collections.abc import Mapping, Sequence

from gpupin.base import variables
from gpupin.base.text import printable, say
from gpupin.command.launcher.containers import narrowing
from gpupin.command.launcher.containers.escapes import read_script
from gpupin.command.launcher.words import APPTAINERS, position_of, shell_text
from gpupin.gpus.placement.plan import Plan, ProcessSpec

_PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_GPU_SWITCHES = ("--nv", "--nvccli")


def with_mask(plan: Plan, env: Mapping[str, str]) -> Plan:
    words, script = plan.job.command, shell_text(plan.job.command)
    at = position_of(APPTAINERS, words)
    inherited = [prefix + variables.MASK for prefix in _PREFIXES if prefix + variables.MASK in env]
    is_direct = at is not None or words[0].endswith(".sif")
    if not (is_direct or inherited or re.search("|".join(APPTAINERS), script)):
        return plan
    if len(plan.gpus) > 1 and not inherited and _sets_mask(script):
        # The prefixed variable would override the masks that this script gives to its containers.
        say(
            f"the script sets the mask itself; under --cleanenv, only APPTAINERENV_{variables.MASK} gets through"
        )
        return plan
    has_nv = any(word in _GPU_SWITCHES for word in words) or {"APPTAINER_NV", "SINGULARITY_NV"} & env.keys()
    if at is not None and plan.gpus and {"run", "exec", "shell"}.intersection(words) and not has_nv:
        say("warning: without --nv the container cannot use the GPUs, unless this machine always adds it")
    processes = tuple(_with_mask(process, plan, env, inherited) for process in plan.processes)
    mask = processes[0].env[_PREFIXES[0] + variables.MASK]
    say(printable(f"added {_PREFIXES[0]}{variables.MASK}={mask}, and the same for Singularity"))
    return plan._replace(processes=processes)


def _sets_mask(script: str) -> bool:
    commands, assignments = read_script(script)
    in_words = any(f"{variables.MASK}=" in word for command in commands for word in command)
    return in_words or any(name.endswith(variables.MASK) for name, _ in assignments)


def _with_mask(
    process: ProcessSpec, plan: Plan, env: Mapping[str, str], inherited: Sequence[str]
) -> ProcessSpec:
    gpus = narrowing.visible_to(process, plan)
    # `--env` wins over the prefixed variables, so it is only checked.
    options = " ".join(process.command)
    for choice in re.findall(rf"--env[ =](?:\S*,)?{variables.MASK}=((?:[^\s,=]+(?:,|\s|$))*)", options):
        narrowing.named(choice.strip(", "), gpus, f"--env {variables.MASK}={choice.strip()}", by_place=False)
    mask, added = process.env[variables.MASK], {}
    # An outer job's variable, which equals that job's mask, is no choice of the user's.
    if inherited and env[inherited[0]] != env.get(variables.MASK):
        choice = env[inherited[0]]
        gpus = narrowing.named(choice, gpus, f"{inherited[0]}={choice}", by_place=False)
        mask = ",".join(gpu.mask_entry for gpu in gpus)
    if "--nvccli" in process.command:  # with --contain it binds only these, and their numbers change
        mask = ",".join(gpu.mask_entry for gpu in gpus)
        added["NVIDIA_VISIBLE_DEVICES"] = mask or "none"
    passed = {name: process.env[name] for name in (variables.ORDER, *_OF_A_RANK) if name in process.env}
    for name, value in {**passed, variables.MASK: mask}.items():
        added.update({prefix + name: value for prefix in _PREFIXES})
    return process._replace(env={**process.env, **added})
