import getpass
import json
import sys

import pexpect
import pytest
from support import GPUPIN, PATIENCE

from gpupin.gpus.devices.absent import no_gpus_error

STATES = {
    "eight-v100": "busy busy free busy busy free free busy",
    "two-a4000": "busy free",
    "mixed": "free free free",
    "lost-gpu": "busy unavailable free",
    "no-permission": "unavailable busy",
    "unified-memory": "free",
    "a100-mig": "unavailable busy free free free free",
}


@pytest.mark.slow
@pytest.mark.parametrize("machine", STATES)
def test_states_agree_in_json_and_in_the_table(host, machine):
    states = STATES[machine].split()
    assert [gpu["state"] for gpu in host.has(machine).gpus()] == states
    rows = host.gpupin().stdout.splitlines()[1:]
    assert [word for row in rows for word in row.split() if word in {*states, "claimed"}] == states


@pytest.mark.parametrize(
    ("machine", "reason"), [("no-driver", "driver is not loaded"), ("version-mismatch", "differ in version")]
)
@pytest.mark.parametrize("words", [["list"], ["run", "echo", "ran"], ["launch", "echo", "ran"]])
def test_without_a_driver_nothing_falls_back_to_the_cpu(host, machine, reason, words):
    refusal = host.has(machine).refusal(*words)
    assert reason in refusal
    assert "--simulate" in refusal
    assert "--cpu" in refusal


def test_json_stays_json_without_a_driver(host):
    result = host.has("no-driver").gpupin("list", "--json", status=125)
    assert json.loads(result.stdout)["gpus"] == []


def test_another_vendors_gpus_are_named(tmp_path):
    for name, kind, vendor in [("gpu", "0x030000", "0x1002"), ("network", "0x020000", "0x8086")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "class").write_text(f"{kind}\n")
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
    assert "only AMD GPUs" in str(no_gpus_error("no driver", str(tmp_path)))


def test_figures_and_ordinals(host):
    gpus = host.gpus(CUDA_VISIBLE_DEVICES="6,3")
    assert [gpu["cuda"] for gpu in gpus] == [None, None, None, 1, None, None, 0, None]
    assert (gpus[3]["total_mib"], gpus[3]["used_mib"], gpus[4]["load_percent"]) == (32768, 20484, 61)
    assert [(p["pid"], p["used_mib"], p["user"]) for p in gpus[3]["processes"]] == [(5000203, 20480, None)]


def test_what_cannot_be_read_is_null(host):
    (gpu,) = host.has("unified-memory").gpus()
    assert (gpu["name"], gpu["total_mib"], gpu["used_mib"]) == ("NVIDIA GB10", None, None)
    closed, secretive = host.has("no-permission").gpus()
    assert (closed["uuid"], closed["problem"]) == (None, "no permission to open it")
    assert (secretive["used_mib"], secretive["processes"]) == (4200, None)


def test_mig_instances_are_devices(host):
    gpus = host.has("a100-mig").gpus()
    assert [(gpu["index"], gpu["mig"]) for gpu in gpus] == [
        (0, None),
        (0, 0),
        (0, 1),
        (0, 2),
        (0, 3),
        (1, None),
    ]
    assert (gpus[2]["uuid"][:8], gpus[2]["total_mib"]) == ("MIG-18f1", 9856)


def test_holders_are_named(host):
    script = host.script(
        "import os, time; print('pid', os.getpid(), flush=True); time.sleep(600)", "train.py"
    )
    pid = int(host.has("gpu\n").start("run", "--run-id", "exp-7", script).expect("pid").out.split()[1])
    (gpu,) = host.has(f"gpu\nused 2GiB\nprocess {pid} 2GiB\n").gpus()
    (process,) = gpu["processes"]
    assert gpu["state"] == "claimed"
    assert (process["user"], process["pid"], process["run_id"]) == (getpass.getuser(), pid, "exp-7")
    assert process["command"].endswith("train.py")
    assert "train.py, run exp-7" in host.gpupin("list").stdout


def test_a_command_line_cannot_steer_the_terminal(host):
    other = host.spawn("sh", "-c", "read x", "\x1b[2J[red]x", stdin=-1)
    table = host.has(f"gpu\nprocess {other.pid} 1GiB\n").gpupin("list").stdout
    assert "\\x1b[2J[red]x" in table
    assert "\x1b" not in table


def test_the_table_is_ascii_where_it_must_be(host):
    table = host.gpupin("list", PYTHONIOENCODING="ascii").stdout
    assert "######.... 20.0/32 GiB" in table


def test_watch_follows_the_machine_on_a_narrow_terminal(host):
    host.has("gpu\nname First card\n")
    with pexpect.spawn(
        GPUPIN, ["list", "--watch"], env={**host.env, "TERM": "xterm"}, timeout=PATIENCE
    ) as watch:
        watch.expect("First card")
        host.has("gpu\nname First card\nused 8GiB\nprocess 5000001 8GiB\n")
        watch.expect("pid 5000001")
        watch.sendintr()
        watch.expect(pexpect.EOF)
    assert watch.exitstatus == 130


def test_neither_import_nor_a_job_loads_torch_or_rich(host):
    check = "import sys, gpupin; gpupin.pin; assert 'torch' not in sys.modules"
    host.call(sys.executable, "-c", check)
    imports = host.call(sys.executable, "-X", "importtime", "-m", "gpupin", "launch", "true").stderr
    loaded = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "gpupin.gpus.devices.nvml" in loaded
    assert not loaded & {"torch", "rich"}
