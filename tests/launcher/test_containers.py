"""Commands that hand the work to something outside the job."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support import TESTBED, alive, eventually

from gpupin.command.launcher.command import reads_program_from_stdin
from gpupin.command.launcher.containers.engine_options import parse_run

# As its manual says: the host's variables pass unless --cleanenv is given, and prefixed ones always pass, and win.
APPTAINER = """#!/bin/sh
case " $* " in *" --cleanenv "*) unset CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER RANK ;; esac
eval "$(env | sed -n 's/^PREFIX_/export /p')"
echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $RANK"
"""
# As its manual says: the command gets a new environment, but for the variables that --preserve-env lists.
SUDO = """#!/bin/bash
if [[ $1 == --preserve-env=* ]]; then IFS=, read -ra names <<< "${1#*=}"; shift; fi
for name in "${names[@]}"; do kept+=("$name=${!name}"); done
exec env -i "${kept[@]}" "$@"
"""


@pytest.fixture
def engines(host):
    """Put the stand-ins on PATH, and return a function that lists the running containers."""
    engine = f"#!{sys.executable}\n{(TESTBED / 'container_engine.py').read_text()}"
    programs = {"docker": engine, "podman": engine}
    programs |= {
        name: APPTAINER.replace("PREFIX", f"{name.upper()}ENV") for name in ("apptainer", "singularity")
    }
    for name, text in programs.items():
        os.chmod(host.script(text, name), 0o755)
    host.script(" ".join(gpu["uuid"] for gpu in host.gpus()), "uuids")
    host.env |= {"PATH": f"{host.folder}:{host.env['PATH']}", "FAKE_ENGINE": str(host.folder)}
    return lambda: sorted(path.stem for path in host.folder.glob("*.container"))


@pytest.mark.slow
def test_a_container_gets_exactly_the_jobs_gpus_or_its_own_choice_among_them(host, engines):
    uuid = host.gpus()[6]["uuid"]
    expected = {
        "docker run image": "5 6",
        "podman run --rm -it image": "5 6",
        "env A=1 docker --log-level warn container run --gpus all --shm-size 8g image": "5 6",
        "docker run --gpus=1 image": "5",
        "docker run --gpus device=6 image": "6",
        f"docker run --gpus device={uuid} image": "6",
        """docker run --gpus '"device=6,5","capabilities=compute,utility"' image""": "5 6",
        "docker run --runtime nvidia image": "5 6",
        "docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=6 image": "6",
        "docker run --runtime nvidia -ite NVIDIA_VISIBLE_DEVICES=none image": "",
        "docker run --gpus all -e CUDA_VISIBLE_DEVICES image": "5 6",
        "docker run --gpus all -eCUDA_VISIBLE_DEVICES=1 image": "6",
        "docker run --privileged --gpus all image": "5 6",
        "podman run --device nvidia.com/gpu=all --env-host image": "5 6",
        "podman run --gpus all image true --gpus 7": "5 6",
    }
    found = {
        line: host.gpupin("run", "--on", "5,6", *shlex.split(line)).stdout[5:].strip() for line in expected
    }
    assert found == expected
    assert (
        host.gpupin("run", "--cpu", "docker", "run", "--gpus", "all", "--runtime=nvidia", "image").stdout
        == "GPUs:\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "machine", "gpu"), [("wsl", "gpu\nwddm 1\n" * 2, "1"), ("jetson", "jetson", "0")]
)
def test_a_container_gets_the_jobs_gpu_where_uuids_do_not_choose(host, engines, platform, machine, gpu):
    host.script(" ".join(gpu["uuid"] for gpu in host.has(machine).gpus()), "uuids")
    for line in (
        "docker run --gpus all",
        "docker run --runtime nvidia",
        "podman run",
        "docker run --privileged",
        f"docker run --gpus all -e CUDA_VISIBLE_DEVICES={gpu}",
    ):
        result = host.gpupin("run", "--on", gpu, *line.split(), "image", FAKE_PLATFORM=platform)
        assert result.stdout == f"GPUs: {gpu}\n", line


def test_a_jetsons_mask_is_never_its_uuid(host):
    host.has("jetson").script("", "control")  # as an MPS daemon leaves it, after which masks have UUIDs
    assert host.mask(CUDA_MPS_PIPE_DIRECTORY=str(host.folder)) == "0"


def test_it_says_what_it_added_and_a_dry_run_shows_it(host, engines):
    uuid, words = host.gpus()[2]["uuid"], ["docker", "run", "--gpus", "all", "image"]
    stderr = host.gpupin("run", *words).stderr
    assert f"added to docker run: --gpus device={uuid}, in place of --gpus all" in stderr
    assert "added to docker run: --name gpupin-" in stderr and "warning" not in stderr
    assert host.plan("run", *words)["ranks"][0]["command"] == [*words[:3], f"device={uuid}", "image"]


@pytest.mark.parametrize(
    ("option", "fix"),
    [
        ("--gpus=device=0", "--on 0"),
        ("--gpus=3", "--gpus 3"),
        ("--device=nvidia.com/gpu=7", "--on 7"),
        ("--env=CUDA_VISIBLE_DEVICES=3", "--on 3"),
    ],
)
def test_a_choice_outside_the_job_is_refused(host, engines, option, fix):
    assert fix in host.refusal("run", "--on", "5,6", "docker", "run", option, "image")


@pytest.mark.parametrize(
    ("victim", "options"), [("gpupin", []), ("job-keeper", []), ("gpupin", ["--name", "mine"])]
)
def test_the_container_ends_with_the_job(host, engines, victim, options):
    job = host.start("run", "docker", "run", *options, "image", "sleep", "600").expect("GPUs: 2")
    assert len(engines()) == 1
    owner = psutil.Process(job.pid)
    (process,) = (process for process in (owner, *owner.children()) if process.name() == victim)
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not engines(), "the container's end")


def test_another_container_of_the_same_name_is_left_alone(host, engines):
    host.call("docker", "run", "-d", "--name", "taken", "image")
    assert "Conflict" in host.gpupin("run", "docker", "run", "--name", "taken", "image", status=125).stderr
    assert engines() == ["taken"]


def test_a_container_that_would_outlive_its_claim_is_refused(host, engines):
    assert "try: gpupin run -d docker run" in host.refusal("run", "docker", "run", "-itd", "image", status=2)
    assert engines() == []


@pytest.mark.parametrize("command", [["podman", "run", "image"], ["sh", "-c", "cd . && podman run image"]])
def test_rootless_podmans_own_process_is_no_part_of_the_job(host, engines, command):
    host.gpupin("run", *command, FAKE_PLATFORM="rootless")
    pause = int((host.folder / "pause.pid").read_text())
    assert alive(pause)
    os.kill(pause, signal.SIGKILL)


def test_the_mask_and_the_ranks_variables_get_through_sudo(host, engines):
    os.chmod(host.script(SUDO, "sudo"), 0o755)
    result = host.gpupin("launch", "--on", "5,6", "sudo", "sh", "-c", "echo $RANK $CUDA_VISIBLE_DEVICES")
    assert sorted(result.stdout.splitlines()) == ["0 5,6", "1 5,6"]


def test_dockers_own_help_agrees_on_which_options_take_a_value():
    if not shutil.which("docker"):
        pytest.skip("it needs docker's client")
    text = subprocess.check_output(["docker", "run", "--help"], text=True)
    options = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( \S+)?  ", text, re.MULTILINE)
    assert len(options) > 80
    for *names, value in options:
        for name in filter(None, names):
            assert parse_run(["docker", "run", name, *value.split(), "image", "-x"]).rest == (
                "image",
                "-x",
            ), name


def test_apptainer_and_singularity_get_the_mask_under_cleanenv(host, engines):
    command = ["exec", "--nv", "--cleanenv", "image.sif", "true"]
    for program in ("apptainer", "singularity"):
        result = host.gpupin("run", "--on", "5,6", program, *command)
        assert result.stdout == "5,6 PCI_BUS_ID \n"
        assert (
            "added APPTAINERENV_CUDA_VISIBLE_DEVICES=5,6" in result.stderr and "warning" not in result.stderr
        )
    wrapper = host.script(shlex.join(["apptainer", *command]), "go.sh")
    assert host.gpupin("run", "bash", wrapper).stdout == "2 PCI_BUS_ID \n"
    host.script(f"# CUDA_VISIBLE_DEVICES=0 was too slow\n{shlex.join(['apptainer', *command])}", "go.sh")
    assert host.gpupin("run", "--on", "5,6", "bash", wrapper).stdout == "5,6 PCI_BUS_ID \n"
    ranks = host.gpupin("launch", "--on", "5,6", "--isolate", "apptainer", *command).stdout
    assert sorted(ranks.splitlines()) == ["5 PCI_BUS_ID 0", "6 PCI_BUS_ID 1"]
    assert "without --nv" in host.gpupin("run", "apptainer", "exec", "image.sif", "true").stderr
    assert "--on 0" in host.refusal("run", "apptainer", *command, APPTAINERENV_CUDA_VISIBLE_DEVICES="0")
    assert "--on 0,1" in host.refusal(
        "run", "apptainer", "exec", "--env", "CUDA_VISIBLE_DEVICES=0,1", "image.sif"
    )


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("tmux new -d python train.py", "gpupin run -d"),
        ("./screen -S a -X screen python train.py", "gpupin run -d"),
        ("screen -dmS a python train.py", None),
        ("bash -euo pipefail -c 'for s in 1 2; do A=1 tmux new -d python t.py $s; done'", "gpupin run -d"),
        ("sudo -Eu me timeout -s INT 8h nice -n 5 tmux new top", "gpupin run -d"),
        ("nice python render.py --target screen", None),
        ("sh -c 'docker run --gpus all image  # unlike $CUDA_VISIBLE_DEVICES'", "does not inherit the mask"),
        ("sh -c 'echo $CUDA_VISIBLE_DEVICES; docker run -e CUDA_VISIBLE_DEVICES=0 a'", "does not inherit"),
        ("sh -c 'ours=$CUDA_VISIBLE_DEVICES; docker run --gpus device=${ours} image'", None),
        ("bash -c 'cd x && tmux new-session -d top'", "gpupin run -d"),
        ("docker compose up", "does not inherit the mask"),
        ("sh -c 'docker run --gpus all image'", "does not inherit the mask"),
        ("sh -c 'docker run --gpus device=$CUDA_VISIBLE_DEVICES image'", None),
        ("""bash -c 'make && python train.py --name "a &" 2>&1  # or tmux, or &'""", None),
        ("nohup python train.py --screen tmux.conf", None),
        ("sudo docker run image", None),
    ],
)
def test_what_would_lose_the_claim_or_the_mask(host, engines, command, told):
    for program in ("tmux", "screen", "sudo"):  # a dry run only looks for them
        os.chmod(host.script("", program), 0o755)
    stderr = host.gpupin("run", "--dry-run", *shlex.split(command)).stderr
    found = [line for line in stderr.splitlines() if "warning" in line]
    assert [told in warning for warning in found] == ([True] if told else [])


def test_the_warning_comes_before_the_wait_and_reads_a_script_as_windows_saves_it(host):
    host.hold("--on", "2").expect("holding")
    (host.folder / "go.sh").write_bytes(b"\xef\xbb\xbf# caf\xe9\r\nnice \\\r\n  tmux new top\r\n")
    stderr = host.start("run", "--on", "2", "--wait", "bash", "go.sh").expect("waiting for").err
    assert stderr.index("gpupin run -d") < stderr.index("waiting for")


@pytest.mark.parametrize(
    ("command", "reads"),
    [
        ("env A=1 python -u -", True),
        ("uv run --with numpy python -", True),
        ("conda run -n old python3.8", True),
        ("bash -euo pipefail", True),
        ("bash -s one two", True),
        ("bash -euo pipefail go.sh -s", False),
        ("env ./render --language python", False),
        ("nice -n 5 python -m pip", False),
    ],
)
def test_a_program_on_stdin_is_seen_behind_wrappers(command, reads):
    assert reads_program_from_stdin(command.split()) == reads
