"""`gpupin doctor`"""

import platform

from gpupin import __version__
from gpupin.base import variables
from gpupin.base.errors import BAD_USAGE
from gpupin.base.job_info import python_path
from gpupin.base.text import say
from gpupin.base.units import parse_duration
from gpupin.command.cli.findings import show
from gpupin.command.cli.parser import Parser, environment
from gpupin.command.doctor import machine
from gpupin.command.doctor.build import check_torch, start_torch
from gpupin.command.doctor.child import Probe
from gpupin.command.doctor.extensions import check_extensions
from gpupin.command.doctor.report import Report
from gpupin.command.doctor.toolchain import check_toolchain
from gpupin.command.doctor.trial import try_gpus
from gpupin.command.launcher.command import active_python
from gpupin.gpus.devices.nvml import Driver, read_driver

_EXAMPLES = """\
  gpupin doctor
  srun --gres=gpu:2 gpupin doctor --test"""


def main(words: list[str]) -> int:
    parser = Parser("doctor", "Find out why this Python cannot use the GPUs, or its extensions.", _EXAMPLES)
    parser.add_argument(
        "--test", action="store_true", help="also run a sum on each unclaimed GPU, and an all-reduce"
    )
    parser.add_argument(
        "--timeout", default="90s", metavar="TIME", help="for each use of torch (default 90s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_simulate()
    args = parser.parse_args(words)
    env, timeout = environment(args), parse_duration(args.timeout)

    report = Report()
    container = ", in a container" if machine.in_container() else ""
    report.note("gpupin", f"{__version__} on {platform.platform()}{container}")
    if variables.SIMULATE in env:
        driver = Driver("simulated")
        env[variables.PYTHON_PATH] = python_path(env.get(variables.PYTHON_PATH))
    else:
        driver = read_driver()
    report.note("driver", str(driver))
    gpus = machine.check_gpus(report, driver, env)
    probe = Probe(active_python(env), env, timeout)
    if torch := start_torch(report, probe):
        check_torch(report, torch, driver, gpus, probe)
        cards = [] if variables.SIMULATE in env else gpus  # a simulated card runs no kernels
        rebuild = check_extensions(report, torch, cards, probe)
        check_toolchain(report, torch, cards, probe, needed=rebuild)
    usable = torch and torch["available"]
    machine.check_shared_memory(report)
    machine.check_claims(report, env)
    untested = args.test and not (usable and try_gpus(report, gpus, probe))

    if not args.json:
        print("".join(f"{topic:12}{fact}\n" for topic, fact in report.facts))
    facts = [{"topic": topic, "fact": fact} for topic, fact in report.facts]
    show(report.findings, as_json=args.json, otherwise="no problem found", facts=facts)
    if untested:
        say("no GPU could be tested")
    if report.findings:
        return 1
    return BAD_USAGE if untested else 0
