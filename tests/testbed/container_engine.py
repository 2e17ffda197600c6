"""A stand-in for `docker` and `podman`, chosen by the name that it is run under. README.md says what it follows.

`run` prints the GPUs that CUDA would show in the container, and then runs the container's command. The container
itself is a file in $FAKE_ENGINE, which lasts until `kill`, whatever becomes of the client.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

IS_PODMAN = "podman" in sys.argv[0]
STATE = Path(os.environ["FAKE_ENGINE"])
MACHINE = (STATE / "uuids").read_text().split()
PLATFORM = os.environ.get("FAKE_PLATFORM")  # wsl, jetson or rootless


def fail(message):
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(125)


def pick(names, among):
    if names == ["all"]:
        return among
    known = {**{str(number): uuid for number, uuid in enumerate(among)}, **{uuid: uuid for uuid in among}}
    return [known.get(name) or fail(f"unknown device {name}") for name in names]


def of_toolkit(names, *, cdi=False):
    if PLATFORM == "jetson" and set(names) - {"all", "0"}:
        fail(f"unsupported device id: {names}")
    if PLATFORM == "wsl" and cdi and names != ["all"]:
        fail(f"unresolvable CDI devices {names}")
    return MACHINE if PLATFORM == "wsl" else pick(names, MACHINE)


def of_gpus_option(text):
    fields = dict(
        field.split("=", 1) if "=" in field else ("count", field) for field in next(csv.reader([text]))
    )
    if (
        fields.keys() - {"count", "device", "driver", "capabilities", "options"}
        or {"count", "device"} <= fields.keys()
    ):
        fail(f"invalid argument {text!r} for --gpus")
    if "device" in fields:
        return of_toolkit(fields["device"].split(","))
    return MACHINE if fields.get("count") == "all" else MACHINE[: int(fields.get("count", 1))]


def run(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for names in (
        "-e --env",
        "--gpus",
        "--device",
        "-v --volume",
        "--label",
        "--runtime",
        "--name",
        "--shm-size",
    ):
        parser.add_argument(*names.split(), action="append", default=[])
    for names in ("--rm", "-d --detach", "-i --interactive", "-t --tty", "--privileged", "--env-host"):
        parser.add_argument(*names.split(), action="store_true")
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args(words)

    env = {"NVIDIA_VISIBLE_DEVICES": "all", **(os.environ if args.env_host else {})}  # as in CUDA's images
    for name, equals, value in (setting.partition("=") for setting in args.env):
        if equals or name in os.environ:
            env[name] = value if equals else os.environ[name]
    devices = [uuid for text in args.gpus if not IS_PODMAN for uuid in of_gpus_option(text)]
    for device in args.device:
        devices += of_toolkit([device.removeprefix("nvidia.com/gpu=")], cdi=True)
    if (
        args.runtime == ["nvidia"]
        and not devices
        and env["NVIDIA_VISIBLE_DEVICES"] not in ("none", "void", "")
    ):
        devices = of_toolkit(env["NVIDIA_VISIBLE_DEVICES"].split(","))
    devices = [uuid for uuid in MACHINE if uuid in devices or args.privileged]
    if "CUDA_VISIBLE_DEVICES" in env:
        devices = pick(re.findall(r"[\w-]+", env["CUDA_VISIBLE_DEVICES"]), devices)

    container = STATE / f"{(args.name or ['nameless'])[-1]}.container"
    if container.exists():
        fail("Conflict. The container name is already in use")
    container.write_text(json.dumps(dict(label.split("=", 1) for label in args.label)))
    print("GPUs:", *map(MACHINE.index, devices), flush=True)
    if not args.detach:
        status = subprocess.call(args.command or ["true"])
        if status >= 0:
            container.unlink()
        sys.exit(status)


def pause():
    """Rootless podman's first call leaves a process behind, for good."""
    if not (file := STATE / "pause.pid").exists():
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        file.write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True, **silent).pid))


def main(words):
    if PLATFORM == "rootless":
        pause()
    while words[0] in ("--log-level", "container"):
        words = words[2 if words[0] == "--log-level" else 1 :]
    if words[0] == "run":
        return run(words[1:])
    container = STATE / f"{words[-1]}.container"
    if not container.exists():
        fail(f"No such container: {words[-1]}")
    if words[:-1] == ["kill"]:
        container.unlink()
    elif words[:2] == ["inspect", "--format"]:
        labels = json.loads(container.read_text())
        print(re.sub(r'{{index \.Config\.Labels "(.*)"}}', lambda name: labels.get(name[1], ""), words[2]))
    else:
        fail(f"unknown command {words}")


main(sys.argv[1:])
