"""Describing a simulated machine, and choosing on it."""

import json

import pytest

WORKSTATION = """
[[gpu]]
name = "RTX A4000"
memory = "16GiB"
used = "11GiB"

[[gpu]]
name = "RTX 4090"
memory = "24G"
count = 2
"""


def test_list_shows_it_and_says_that_it_is_simulated(host):
    host.script(WORKSTATION, "machine.toml")
    listing = json.loads(host.has("no-driver").gpupin("list", "--json", "--simulate", "machine.toml").stdout)
    assert listing["simulated"]
    assert [(gpu["name"], gpu["total_mib"], gpu["state"], gpu["cuda"]) for gpu in listing["gpus"]] == [
        ("RTX A4000", 16384, "busy", 0),
        ("RTX 4090", 24576, "free", 1),
        ("RTX 4090", 24576, "free", 2),
    ]
    assert "simulated" in host.gpupin(GPUPIN_SIMULATE="2x8GiB").stdout


def test_the_grant_and_the_count_apply_and_nothing_is_claimed(host):
    host.hold("--simulate", "8", "--gpus", "all").expect("holding")
    assert host.mask("--simulate", "8", "--gpus", "2", CUDA_VISIBLE_DEVICES="6,5") == "5,6"
    assert not host.claims.exists()
    assert "only 2 GPUs" in host.refusal("run", "--simulate", "2", "--gpus", "3", "true")


def test_waiting_for_it_to_change_is_refused(host):
    host.script(WORKSTATION, "machine.toml")
    assert "busy" in host.refusal("run", "--simulate", "machine.toml", "--on", "0", "--wait", "true")


def test_a_job_inherits_it_without_the_file_and_is_told_even_when_quiet(host):
    host.script(WORKSTATION, "machine.toml")
    result = host.gpupin(
        "run", "--quiet", "--simulate", "machine.toml", "sh", "-c", "rm machine.toml; gpupin"
    )
    assert "RTX 4090" in result.stdout
    assert "simulated" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(host, encoding):
    (host.folder / "machine.toml").write_text(WORKSTATION, encoding, newline="\r\n")
    assert len(host.gpus(GPUPIN_SIMULATE="machine.toml")) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("0", "no GPUs"),
        ("65", "at most 64"),
        ("2x16", "no unit"),
        ("two", "a count (8)"),
        ("", "a count (8)"),
        ("absent.toml", "No such file"),
        ("/dev/zero", "larger than 64 KiB"),
        ("\nnot toml", "is not TOML"),
        ("\n[gpu]", "[[gpu]] tables"),
        ("\n[[gpu]]\nmemroy = '1G'", "its keys are"),
        ("\n[[gpu]]\nmemory = 16", "no unit"),
        ("\n[[gpu]]\nused = '17G'", "more is used"),
        ("\n[[gpu]]\ncount = 1000000000000", "at most 64"),
    ],
)
def test_what_is_no_machine_is_refused(host, spec, complaint):
    spec = host.script(spec, "machine.toml") if spec.startswith("\n") else spec
    assert complaint in host.refusal("run", "--simulate", spec, "true", status=2)


def test_strict_needs_the_simulator(host):
    assert "--simulate" in host.refusal("launch", "--strict", "true", status=2)
