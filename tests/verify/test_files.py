"""`verify` changes no file that was there. Every file that these scripts write to is the test's own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from services import needs
from support import GPUPIN, eventually

# The command, on a machine whose kernel refuses the named calls.
LACKING = """
import errno, sys
from gpupin.command.cli.main import main
from gpupin.command.verify import landlock, overlay

def refuse(*_):
    raise PermissionError(errno.EPERM, "Operation not permitted")

for name in sys.argv[1].split(","):
    globals()[name].call = refuse
sys.exit(main(sys.argv[2:]))
"""
# It tries each kind of change, and tells which of them it can then see.
CHANGING = """
cd "$1"
echo new > written && grep -q new written && echo did write
echo more >> "odd, name: here/appended" && echo did append
rm removed && echo did remove
mv renamed elsewhere && echo did rename
truncate -s 0 truncated && echo did truncate
echo new > link && echo did follow
rm -r results && mkdir results && echo did empty
touch made && echo did make
exit 1
"""
EVERY_CHANGE = {"write", "append", "remove", "rename", "truncate", "follow", "empty", "make"}


def fill(folder):
    for name in (
        "written",
        "odd, name: here/appended",
        "removed",
        "renamed",
        "truncated",
        "results/one",
        "target",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "link").symlink_to(folder / "target")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def changes_in(output):
    return {line.removeprefix("did ") for line in output.split("\n") if line.startswith("did ")}


def seen_changes(host, folder, *command):
    """Run the changing script under that command, which must leave the folder as it was."""
    before = contents(folder)
    words = ["verify", "--cpu", "--log-dir", "logs", "sh", host.script(CHANGING, "change.sh"), str(folder)]
    host.call(*command, *words, status=2)
    assert contents(folder) == before
    logs = [log.read_text() for log in (host.folder / "logs").iterdir()]
    # Two ranks get in each other's way, so the run of one process is the one that can do everything.
    return max(map(changes_in, logs), key=len)


@pytest.fixture
def namespaces():
    if subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this machine allows no namespaces")


@pytest.fixture
def landlock():
    from gpupin.command.verify import landlock

    try:
        subprocess.run(["true"], preexec_fn=lambda: landlock.enter([]))
    except subprocess.SubprocessError:
        pytest.skip("this kernel has no Landlock")


@pytest.fixture
def in_shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.slow
def test_a_script_saves_and_reloads_its_checkpoint_and_the_real_one_stays(host, namespaces):
    script = host.script("""
        import os, torch, gpupin
        job = gpupin.init(seed=0)
        model = gpupin.parallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        assert open("model.pt").read() == "weeks of work"  # and not what an earlier run saved
        for x in gpupin.shard(torch.utils.data.DataLoader(torch.randn(64, 4), 8)):
            job.barrier()
            if job.is_main:
                torch.save(model.state_dict(), "model.pt")
            job.barrier()
            model.load_state_dict(torch.load("model.pt"))
            model(x).square().mean().backward()
            optimizer.step()
    """)
    (checkpoint := host.folder / "model.pt").write_text("weeks of work")
    (temporary := host.folder / "temporary").mkdir()
    assert host.gpupin("verify", "--cpu", script, TMPDIR=str(temporary)).stdout.startswith("same")
    assert checkpoint.read_text() == "weeks of work"
    assert not any(temporary.iterdir())


@pytest.mark.slow
def test_the_script_sees_its_changes_and_nobody_else_does(host, namespaces, in_shared_memory):
    assert seen_changes(host, fill(host.folder / "files"), GPUPIN) == EVERY_CHANGE
    shutil.rmtree(host.folder / "logs")
    assert "append" in seen_changes(host, fill(in_shared_memory), GPUPIN)


def test_a_user_without_privileges_in_a_folder_that_has_a_mount_and_a_group(host, namespaces):
    """No overlay can cover such a folder, nor copy one of another group."""
    needs("setpriv", root=True)
    user = 61001
    with tempfile.TemporaryDirectory() as top:
        project = fill(Path(top, "project"))
        (project / "data").mkdir()
        subprocess.run(["chown", "-R", f"{user}:{user}", top], check=True)
        os.chown(project / "odd, name: here", user, user + 1)
        script = f"""
import os, subprocess, sys, pathlib
from gpupin.command.verify import protection
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "{project}/data"], check=True)
os.chdir("{project}")
os.setgroups([{user + 1}]), os.setgid({user}), os.setuid({user})
protection.overlay.call("prctl", 4, 1, 0, 0, 0)  # as after an exec, /proc/self is this user's
own, scratch = (pathlib.Path("{top}", name) for name in ("own", "scratch"))
own.mkdir(), scratch.mkdir()
command, env = ["sh", "-c", {CHANGING!r}, "sh", "."], {{"GPUPIN_CLAIMS_DIR": "{top}/claims"}}
job, by = protection.start(command, env, sys.stdout.buffer, own, scratch, protect=True)
job.wait()
print(by.name)
"""
        before = contents(project)
        stdout = host.call("unshare", "--mount", sys.executable, "-c", script).stdout
        assert contents(project) == before
    assert stdout.endswith("OVERLAY\n")
    # Each folder beside the mount has an overlay of its own, and so cannot be removed.
    assert changes_in(stdout) == EVERY_CHANGE - {"empty"}


@pytest.mark.slow
def test_without_namespaces_the_script_may_not_write(host, landlock, in_shared_memory):
    command = [sys.executable, host.script(LACKING), "overlay"]
    assert seen_changes(host, fill(host.folder / "files"), *command) == set()
    assert seen_changes(host, fill(in_shared_memory), *command) == set()
    assert "--allow-writes" in host.call(*command, "verify", "--cpu", "touch", "made", status=2).stdout


@pytest.mark.slow
def test_without_namespaces_a_script_that_writes_nothing_gets_its_verdict(host, landlock):
    script = host.script(
        """
        import torch, gpupin
        model = gpupin.parallel(torch.nn.Linear(4, 1))
        for x in gpupin.shard(torch.utils.data.DataLoader(torch.arange(64.0).view(16, 4), 4)):
            model(x).mean().backward()
        """,
        "train.py",
    )
    command = [sys.executable, host.script(LACKING), "overlay"]
    assert host.call(*command, "verify", "--simulate", "2", script).stdout.startswith("same")


def test_where_nothing_protects_the_files_it_refuses_until_it_is_allowed(host):
    command = [sys.executable, host.script(LACKING), "overlay,landlock", "verify", "--json", "--cpu"]
    verdict = json.loads(host.call(*command, "touch", "made", status=2).stdout)
    assert verdict["cause"] == "refused" and verdict["advice"].startswith("--allow-writes")
    assert not (host.folder / "made").exists()
    host.call(*command, "--allow-writes", "touch", "made", status=2)
    assert (host.folder / "made").exists()


def test_other_jobs_see_its_claim_and_a_signal_leaves_nothing(host):
    (temporary := host.folder / "temporary").mkdir()
    job = host.start("verify", "--on", "2,3", "sleep", "600", env={"TMPDIR": str(temporary)})
    eventually(lambda: host.gpus()[3]["claims"] and any(host.claims.glob("*.claim")))
    job.terminate()
    assert job.finish() == 143
    assert not any(temporary.iterdir()) and not host.processes()


def test_the_copied_logs_are_private(host):
    host.gpupin("verify", "--cpu", "--log-dir", "logs", "sh", "-c", "echo a token", status=2)
    assert {log.stat().st_mode & 0o777 for log in (host.folder / "logs").iterdir()} == {0o600}
