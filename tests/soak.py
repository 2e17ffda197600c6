"""Many jobs on four stand-in GPUs, while jobs are killed, claim files deleted and GPUs lost, all at random.
Some of the jobs are detached, and some are sweeps. Meanwhile gpupin is reinstalled under them, their lock file is
deleted, and (for root) their disk fills up. None of their runs may be lost, repeated or wrongly called done.

The long form: `python tests/soak.py --jobs 500 --seed 1`.
"""

import argparse
import math
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import cycle
from pathlib import Path

import psutil
from support import GPUPIN, PATIENCE, TESTBED, Host, build_library, fill

from gpupin.command.records.store import Store

# Each GPU has a lock that lasts while any process of its job lives, a daemon included.
WORKER = """
import fcntl, os, subprocess, sys, time
gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
gpus = [gpu[-1] for gpu in gpus]  # a UUID ends in its GPU's number
if "LOCAL_RANK" in os.environ:
    gpus = [gpus[int(os.environ["LOCAL_RANK"])]]
locks = [os.open(f"gpu{gpu}.lock", os.O_CREAT) for gpu in gpus]
for lock in locks:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(gpus, file=open("clashes", "a"))
if sys.argv[3:] and os.environ.get("RANK", "0") == "0":
    os.write(os.open("runs", os.O_WRONLY | os.O_CREAT | os.O_APPEND), f"{sys.argv[3]}\\n".encode())
if sys.argv[2] == "daemon":
    subprocess.Popen(["sleep", "600"], pass_fds=locks, start_new_session=True)
print("working", flush=True)
time.sleep(float(sys.argv[1]))
print("finished")
"""
REQUESTS = (["run"], ["run"], ["run", "--gpus", "2"], ["launch", "--gpus", "2"], ["launch", "--on", "1,2,3"])
VICTIMS = (None, None, "rank", "keeper", "supervisor", "group", "waiter")
AT_ONCE = 8
LIVE = ("waiting", "running")


def machine(lost=None):
    gpus = [f"gpu\nuuid GPU-{n:08}-0000-4000-8000-{n:012}\n" for n in range(4)]
    if lost is not None:
        gpus[lost] += "error * gpu_lost\n"
    return "".join(gpus)


class Mishaps:
    """Deletes claims and loses GPUs. A lost GPU soon comes back, as after a reset."""

    def __init__(self, host, seed, struck):
        self.host, self.rng, self.struck = host, random.Random(seed), struck
        self.next_deletion = self.next_change = time.monotonic() + 0.5
        self.lost = None

    def happen(self):
        now = time.monotonic()
        if now > self.next_deletion:
            self.next_deletion = now + self.rng.uniform(0.05, 1)
            self.delete_claims()
        if now > self.next_change:
            self.lost = self.rng.randrange(4) if self.lost is None else None
            self.next_change = now + self.rng.uniform(0.2, 4 if self.lost is None else 1)
            self.struck["lost GPU"] += self.lost is not None
            self.host.has(machine(self.lost))

    def delete_claims(self):
        if self.rng.random() < 0.3:
            shutil.rmtree(self.host.claims, ignore_errors=True)
            self.struck["claims folder"] += 1
        for file in self.host.claims.glob("*.claim"):
            if self.rng.random() < 0.5:
                file.unlink(missing_ok=True)
                self.struck["claim file"] += 1


def strike(job, victim, number):
    """Whether its victim was there."""
    if victim != "waiter" and "working" not in job.out:
        return False
    with suppress(psutil.Error, ProcessLookupError, StopIteration, IndexError):
        if victim == "group":
            os.killpg(job.pid, number)
        elif victim in ("supervisor", "waiter"):
            job.send_signal(number)
        else:
            keeper = next(
                child for child in psutil.Process(job.pid).children() if child.name() == "job-keeper"
            )
            (keeper if victim == "keeper" else keeper.children()[0]).kill()
        return True
    return False


class Unattended:
    """Detached jobs and sweeps. Some runs are stopped or have their owners killed; every other must succeed, once."""

    def __init__(self, host, seed, struck):
        self.host, self.rng, self.struck = host, random.Random(seed), struck
        self.numbers, self.spared = [], set()
        # Only these jobs use the copy. A command that is typed in the middle of a reinstall may well fail.
        self.package = host.with_own_installation()
        self.env = {"PYTHONPATH": host.env.pop("PYTHONPATH")}
        self.disk = Path(host.env["XDG_STATE_HOME"])
        self.troubles = cycle([self.reinstall, self.delete_lock, self.fill_disk])
        self.cure, self.next_trouble = None, math.inf

    def suffer(self):
        """One trouble follows another, and each lasts for a moment."""
        if time.monotonic() < self.next_trouble:
            return
        self.cure = self.recover() if self.cure else next(self.troubles)()
        self.next_trouble = time.monotonic() + self.rng.uniform(0.3, 1.5)

    def recover(self):
        if self.cure:
            self.cure()

    def reinstall(self):
        """As pip does it: the old files are moved aside, and the new ones come one by one."""
        self.struck["reinstall"] += 1
        old = self.package.rename(self.package.with_name("old"))
        return lambda: (shutil.copytree(old, self.package), shutil.rmtree(old))

    def delete_lock(self):
        self.struck["lock file"] += 1
        (self.host.records / "lock").unlink(missing_ok=True)

    def fill_disk(self):
        if self.disk.is_mount():
            self.struck["full disk"] += 1
            fill(self.disk)
            return (self.disk / "filler").unlink

    def submit(self, worker, name):
        # These requests name no GPU, so a lost one never refuses them.
        verb, *options = self.rng.choice(REQUESTS[:-1])
        each = self.rng.choice([[], ["--each", "n=1-3"]])
        words = [verb, "-d", *options, *each, worker, "0.2", "alone", f"{name}.{{n}}"]
        result = self.host.gpupin(*words, status=None, **self.env)
        if not (numbers := result.stdout.split()):
            assert "No space left" in result.stderr, result.stderr
            return
        self.next_trouble = min(self.next_trouble, time.monotonic())
        self.struck["sweep" if each else "detached"] += 1
        self.numbers += numbers
        self.spared.update(numbers)
        if self.rng.random() < 0.3:
            self.spared.remove(victim := self.rng.choice(numbers))
            if owner := self.rng.random() < 0.5 and Store(self.host.env).owner(int(victim)):
                with suppress(ProcessLookupError):
                    os.kill(owner, signal.SIGKILL)
            else:
                self.host.gpupin("stop", victim)
            self.struck["killed run" if owner else "stopped run"] += 1

    def ended(self, numbers):
        if numbers:
            self.host.gpupin("wait", *numbers, status=None)
        return {str(job["id"]): job for job in self.host.jobs()}

    def faults(self):
        self.recover()
        jobs = self.ended(self.numbers)
        # A full disk fails a run, and `rerun --failed` must then find just that run.
        cramped = {n for n in self.spared if jobs[n]["state"] == "failed" and "No space" in str(jobs[n])}
        again = self.host.gpupin("rerun", "--failed", *self.spared).stdout.split() if self.spared else []
        jobs = self.ended(again)
        file = self.host.folder / "runs"
        starts = Counter(file.read_text().split() if file.exists() else ())
        name = {number: jobs[number]["command"][-1] for number in (*self.numbers, *again)}
        faults = [
            f"job {number} is still {job['state']}" for number, job in jobs.items() if job["state"] in LIVE
        ]
        if sorted(map(name.get, cramped)) != sorted(map(name.get, again)):
            faults.append(f"jobs {sorted(cramped)} had no room, and {again} were run again")
        starts -= Counter(name[number] for number in cramped if jobs[number]["started"])
        faults += [f"run {run} was started {times} times" for run, times in starts.items() if times > 1]
        for number in (self.spared - cramped).union(again):
            if jobs[number]["state"] != "done" or not starts[name[number]]:
                faults.append(f"job {number} was lost: {jobs[number]}")
        for number in name:
            log = self.host.log(number)
            if jobs[number]["state"] == "done" and not ("working" in log and "finished" in log):
                faults.append(f"job {number} is done, and its log is {log!r}")
        self.struck["run without room"] += len(cramped)
        return faults


def soak(host, jobs, seed, share_claims=True):
    """Gives a count of what was killed, deleted or lost, and a list of what went wrong."""
    with host.small_disk(f"{jobs * 128}k") if os.geteuid() == 0 else nullcontext():
        return _soak(host, jobs, seed, share_claims)


def _soak(host, jobs, seed, share_claims):
    rng, worker, struck, faults = random.Random(seed), host.script(WORKER), Counter(), []
    (scratch := host.folder / "tmp").mkdir()
    host.has(machine()).env |= {"SOAK": str(host.folder), "TMPDIR": str(scratch)}
    running, started, progress = [], 0, time.monotonic()
    mishaps, unattended = Mishaps(host, seed, struck), Unattended(host, seed, struck)
    while started < jobs or running:
        mishaps.happen()
        unattended.suffer()
        if started < jobs and len(running) < AT_ONCE:
            words = [*rng.choice(REQUESTS), "--wait", worker, str(rng.uniform(0.1, 0.4))]
            own = {} if share_claims else {"GPUPIN_CLAIMS_DIR": str(host.folder / f"claims{started}")}
            job = host.start(*words, rng.choice(["daemon", "alone", "alone"]), env=own)
            job.victim, job.signal = (
                rng.choice(VICTIMS),
                rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]),
            )
            job.due, job.struck = time.monotonic() + rng.uniform(0, 1), False
            running.append(job)
            started += 1
            if share_claims and started % 4 == 0:
                unattended.submit(worker, started)
        for job in list(running):
            if job.poll() is not None:
                running.remove(job)
                progress = time.monotonic()
                named_a_lost_gpu = job.returncode == 125 and "--on" in job.args and "lost:" in job.err
                if (job.returncode and not job.struck and not named_a_lost_gpu) or "Traceback" in job.err:
                    faults.append(f"status {job.returncode}: {job.err}")
            elif job.victim and not job.struck and time.monotonic() > job.due:
                job.struck = strike(job, job.victim, job.signal)
                struck[job.victim] += job.struck
        if time.monotonic() > progress + PATIENCE:
            return struck, [*faults, "no job ends any more"]
        time.sleep(0.01)
    host.has(machine())
    return struck, faults + unattended.faults() + remains(host, scratch)


def remains(host, scratch):
    # The next job also removes the unlocked files of claims whose holders were killed outright.
    host.call(GPUPIN, "run", "--gpus", "4", "--wait-for", "60s", "true")
    deadline = time.monotonic() + 10
    while (left := survivors(host)) and time.monotonic() < deadline:
        time.sleep(0.1)
    files = [*host.claims.iterdir(), *scratch.iterdir()]
    clashes = (host.folder / "clashes").read_text().splitlines() if (host.folder / "clashes").exists() else []
    return [
        *(f"two jobs on GPU {gpus}" for gpus in clashes),
        *(f"left behind: {thing}" for thing in left + files),
    ]


def survivors(host):
    everyone = psutil.process_iter(["environ", "cmdline"])
    return [
        one.info["cmdline"] for one in everyone if (one.info["environ"] or {}).get("SOAK") == str(host.folder)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        build_library(TESTBED / "fake_nvml.c", Path(name, "nvml", "libnvidia-ml.so.1"))
        stand_in = Host(Path(name), Path(name))
        try:
            kills, problems = soak(stand_in, args.jobs, args.seed)
        finally:
            stand_in.close()
    print(f"{args.jobs} jobs; struck: {dict(kills)}; {len(problems)} faults", *problems, sep="\n")
    raise SystemExit(bool(problems))
