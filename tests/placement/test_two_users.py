"""Claims between two users who are not root."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from support import Host, eventually

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")

ONE, OTHER = 60001, 60002

# The interpreter and the checkout may lie where only root can read, so everything is loaded first.
AS_USER = """
import ctypes, encodings.idna, locale, os, psutil, pynvml, shutil, sys
import gpupin.command.cli.main, gpupin.command.cli.run, gpupin.command.cli.list
import gpupin.gpus.devices.nvml, gpupin.base.toml, webencodings
gpupin.base.toml.parse_toml("")
ctypes.CDLL("libnvidia-ml.so.1")
uid = int(sys.argv[1])
os.setgroups([]); os.setgid(uid); os.setuid(uid); os.umask(0o077)
sys.exit(gpupin.command.cli.main.main(sys.argv[2:]))
"""


@pytest.fixture
def host(libraries):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        host = Host(Path(folder), libraries)
        yield host
        host.close()


def start(host, uid, *words):
    return host.spawn(sys.executable, "-c", AS_USER, str(uid), *words)


def mask_for(host, uid):
    job = start(host, uid, "run", "printenv", "CUDA_VISIBLE_DEVICES")
    assert job.finish() == 0, job.err
    return job.out.strip(), job.err


def test_each_sees_the_others_claim_until_it_ends(host):
    first = start(host, ONE, "run", "sh", "-c", "echo holding; exec sleep 600").expect("holding")
    mask, said = mask_for(host, OTHER)
    assert mask == "5"
    assert "warning" not in said
    waiter = start(host, OTHER, "run", "--on", "2", "--wait", "true").expect("place 1")
    assert f"uid {ONE}, pid {first.pid}" in waiter.err
    first.kill()
    assert waiter.finish() == 0
    eventually(lambda: not os.listdir(host.claims))


def test_another_users_files_neither_break_a_run_nor_are_written(host):
    mask_for(host, ONE)
    target = host.folder / "thesis"
    target.write_text("kept")
    os.chown(target, OTHER, OTHER)
    dead, secret, link = (host.claims / f"{n:016x}.claim" for n in range(3))
    dead.write_text('{"version": 1, "gpus": ["GPU-6b0d549b-6f03-675a-1600-a35a099950d8"]}')
    secret.touch(0o600)
    link.symlink_to(target)
    for path in (dead, secret, link):
        os.chown(path, ONE, ONE, follow_symlinks=False)
    mask, said = mask_for(host, OTHER)
    assert (mask, target.read_text()) == ("2", "kept")
    assert "warning" not in said


def test_no_existing_file_is_opened_to_create_it(host):
    """With fs.protected_regular, O_CREAT without O_EXCL fails on another user's file in a sticky folder."""
    result = host.python("""
        import os, sys, gpupin
        gpupin.pin
        def audit(event, args):
            if event == "open" and str(args[0]).endswith(".claim") and args[2] & os.O_CREAT:
                print(bool(args[2] & os.O_EXCL))
        sys.addaudithook(audit)
        gpupin.pin(on=2); gpupin.pin(on=5)
    """)
    assert result.stdout.split() == ["True", "True"]


def test_a_folder_that_is_another_users_link_is_not_followed(host):
    (home := host.folder / "home").mkdir()
    os.chown(home, OTHER, OTHER)
    host.claims.symlink_to(home)
    os.chown(host.claims, ONE, ONE, follow_symlinks=False)
    job = start(host, OTHER, "run", "ls", "-A", str(home))
    assert (job.finish(), job.out) == (0, "")
    assert "another user's link" in job.err


def test_a_folder_that_is_closed_gives_a_warning(host):
    host.claims.mkdir(0o755)
    mask, said = mask_for(host, OTHER)
    assert mask == "2"
    assert "warning: cannot use the claims folder" in said
