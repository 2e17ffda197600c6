import fcntl
import json
import os
import signal
import stat
from itertools import pairwise

import pytest
from support import eventually, idle_gpus

FIRST_UUID = "GPU-9e3779b9-0000-4000-8000-000000000000"

# Fails if another job is on the same GPU at the same time.
EXCLUSIVE_USE = 'mkdir "on$CUDA_VISIBLE_DEVICES" && sleep 0.1 && rmdir "on$CUDA_VISIBLE_DEVICES"'


@pytest.mark.slow
def test_fifty_waiting_jobs_share_no_gpu_and_all_finish(host):
    jobs = [host.start("run", "--wait", "sh", "-c", EXCLUSIVE_USE) for _ in range(50)]
    assert [job.finish() for job in jobs] == [0] * 50
    assert os.listdir(host.claims) == []


def winners_of_a_race(host, size):
    jobs = [host.hold() for _ in range(size)]
    eventually(lambda: all(job.poll() is not None or "holding" in job.out for job in jobs))
    assert {job.poll() for job in jobs} == {None, 125}
    return sorted(job.out for job in jobs if job.out)


@pytest.mark.slow
def test_of_fifty_jobs_at_once_three_get_the_three_idle_gpus(host):
    assert winners_of_a_race(host, 50) == ["holding 2\n", "holding 5\n", "holding 6\n"]


def test_a_process_that_keeps_the_folders_lock_only_delays(host):
    host.claims.mkdir()
    folder = os.open(host.claims, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    winners = winners_of_a_race(host, 12)
    os.close(folder)
    assert winners
    assert len(set(winners)) == len(winners)


def test_a_claim_made_between_choosing_and_claiming_is_seen(host):
    result = host.has(idle_gpus(2)).python(f"""
        import gpupin
        from gpupin.gpus.claims.claim import Claim
        from gpupin.gpus.claims.board import Board

        publish, rivals = Board.publish, []
        def after_a_rival(board, claim):
            Board.publish = publish
            rivals.append(publish(board, Claim("", ("{FIRST_UUID}",))))
            return publish(board, claim)
        Board.publish = after_a_rival
        print(gpupin.pin()[0].index)
    """)
    assert result.stdout == "1\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_claim_ends_with_its_job(host, number):
    job = host.hold("--on", "2").expect("holding")
    assert host.gpus()[2]["state"] == "claimed"
    job.send_signal(number)
    eventually(lambda: not os.listdir(host.claims))
    assert host.mask("--on", "2") == "2"


def test_a_claimed_gpu_is_taken_only_by_force(host):
    host.hold("--on", "2", "--run-id", "first").expect("holding")
    for options in (["--on", "2"], ["--gpus", "all"], ["--on", "2", "--memory", "1G"]):
        assert "run first" in host.refusal("run", *options, "true")
    assert "--on 2 --force" in host.refusal("run", "--on", "2", "true")
    assert "run first" in host.gpupin("run", "--on", "2", "--force", "true").stderr


def test_claims_follow_the_uuid_when_gpus_are_renumbered(host):
    host.has("gpu\nuuid GPU-aa\ngpu\nuuid GPU-bb\n").hold("--on", "1").expect("holding")
    assert "claimed" in host.has("gpu\nuuid GPU-bb\n").refusal("run", "true")


def test_a_dry_run_claims_and_starts_nothing(host):
    assert "cuda:0 = GPU 2" in host.gpupin("run", "--dry-run", "--log-dir", "logs", "touch", "ran").stdout
    assert sorted(os.listdir(host.folder)) == ["gpupin.toml", "machine.txt"]


def test_sharers_count_what_others_have_claimed_but_not_used(host):
    first = host.has("gpu\n").start("run", "--memory", "10G", "sh", "-c", "echo pid $$; exec sleep 600")
    pid = int(first.expect("pid").out.split()[1])
    assert "6.0 GiB free" in host.refusal("run", "--memory", "7G", "true")
    host.has(f"gpu\nused 4GiB\nprocess {pid} 4GiB\n")  # part of the claim is in use: not counted twice
    assert host.mask("--memory", "6G") == "0"
    host.has(f"gpu\nused 12GiB\nprocess {pid} 12GiB\n")  # more than was claimed
    assert "4.0 GiB free" in host.refusal("run", "--memory", "6G", "true")
    assert "sharing 10.0 GiB" in host.refusal("run", "true")


def test_jobs_inside_a_job_divide_its_gpus(host):
    sweep = host.script(
        f"""
        for i in 1 2 3 4 5 6; do
            gpupin run --wait sh -c '{EXCLUSIVE_USE} && echo $CUDA_VISIBLE_DEVICES $GPUPIN_RUN_ID' &
        done
        wait
        """,
        "sweep.sh",
    )
    lines = [line.split() for line in host.gpupin("run", "--on", "3,6", "sh", sweep).stdout.splitlines()]
    assert {line[0] for line in lines} <= {"3", "6"}
    assert len({line[1] for line in lines}) == 6


def test_a_job_with_a_cleared_environment_still_knows_its_own_claim(host):
    inner = ["env", "-u", "GPUPIN_CLAIMS", "gpupin", "run", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert host.gpupin("run", "--on", "6", *inner).stdout == "6\n"


def test_an_outside_waiter_does_not_block_the_jobs_inside(host):
    sweep = "echo ready; until [ -e go ]; do sleep 0.05; done; gpupin run echo inner"
    outer = host.has("gpu\n").start("run", "sh", "-c", sweep).expect("ready")
    waiter = host.start("run", "--wait", "true").expect("place 1")
    (host.folder / "go").touch()
    assert (outer.finish(), waiter.finish()) == (0, 0)
    assert "inner" in outer.out


class TestQueue:
    def queue(self, host, name, place, *options):
        return host.start("run", "--wait", *options, "sh", "-c", f"echo {name} >> order").expect(
            f"place {place}"
        )

    def order(self, host):
        return (host.folder / "order").read_text().split()

    def test_first_come_first_served(self, host):
        holder = host.has("gpu\n").hold().expect("holding")
        waiters = [self.queue(host, n, n) for n in range(1, 6)]
        assert len(json.loads(host.gpupin("list", "--json").stdout)["queue"]) == 5
        holder.terminate()
        assert [waiter.finish() for waiter in waiters] == [0] * 5
        assert self.order(host) == list("12345")

    def test_small_jobs_do_not_starve_a_large_one(self, host):
        holder = host.has(idle_gpus(2)).hold().expect("holding")
        large = self.queue(host, "large", 1, "--gpus", "2")
        assert "ahead in the queue" in host.refusal("run", "true")
        assert [gpu["state"] for gpu in host.gpus()] == ["claimed", "claimed"]
        small = self.queue(host, "small", 2)
        holder.terminate()
        assert (large.finish(), small.finish()) == (0, 0)
        assert self.order(host) == ["large", "small"]

    def test_a_waiter_for_other_gpus_is_not_ahead(self, host):
        host.has(idle_gpus(2)).hold("--gpus", "2").expect("holding")
        self.queue(host, "a", 1, "--on", "0")
        assert "place 2" not in self.queue(host, "b", 1, "--on", "1").err

    def test_a_stopped_waiter_holds_nobody_up(self, host):
        holder = host.has("gpu\n").hold().expect("holding")
        first, second = self.queue(host, "first", 1), self.queue(host, "second", 2)
        first.send_signal(signal.SIGSTOP)
        holder.terminate()
        assert second.finish() == 0
        first.send_signal(signal.SIGCONT)
        assert first.finish() == 0
        assert self.order(host) == ["second", "first"]

    def test_a_waiter_blocked_from_outside_holds_nobody_up(self, host):
        host.has("gpu\nprocess 5000001 1GiB\ngpu\n")
        large = self.queue(host, "large", 1, "--gpus", "2")
        assert host.mask() == "1"
        host.has(idle_gpus(2))
        assert large.finish() == 0

    def test_a_claim_beside_an_outside_process_does_not_make_it_reachable(self, host):
        host.has("gpu\nprocess 5000001 1GiB\ngpu\n").hold("--on", "0", "--memory", "1G").expect("holding")
        self.queue(host, "large", 1, "--gpus", "2")
        assert host.mask() == "1"

    def test_wait_also_waits_for_named_gpus(self, host):
        refusal = host.refusal("run", "--on", "3", "--wait-for", "0.3s", "echo", "ran")
        assert "after waiting 0.3s" in refusal

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_an_interrupted_waiter_leaves_nothing(self, host, number):
        waiter = self.queue(host, "never", 1, "--on", "3")
        waiter.send_signal(number)
        assert waiter.finish() == 128 + number
        assert os.listdir(host.claims) == []


class TestFolder:
    def locked(self, host, name, content):
        host.claims.mkdir(exist_ok=True)
        file = (host.claims / f"{name:016x}.claim").open("wb", buffering=0)
        file.write(content if isinstance(content, bytes) else json.dumps(content).encode())
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def test_it_is_open_to_all_whatever_the_umask(self, host):
        host.spawn("gpupin", "run", "sh", "-c", "echo up; sleep 600", umask=0o077).expect("up")
        (claim,) = host.claims.iterdir()
        assert (stat.S_IMODE(host.claims.stat().st_mode), stat.S_IMODE(claim.stat().st_mode)) == (
            0o1777,
            0o644,
        )

    def test_a_claim_of_version_1_is_read_whole(self, host):
        text = (
            f'{{"version": 1, "gpus": ["{FIRST_UUID}"], "parents": [], "memory": 4294967296,'
            ' "waiting": false, "count": 1, "since": 1790000000.5, "pid": 7, "pid_space": "x/1",'
            ' "run_id": "old", "program": "t.py"}'
        )
        with self.locked(host, 1, text.encode()):
            (claim,) = host.has("gpu\n").gpus()[0]["claims"]
            assert (claim["run_id"], claim["command"], claim["memory_mib"]) == ("old", "t.py", 4096)
            assert host.mask("--memory", "12G") == "0"

    def test_a_claim_of_a_later_version_is_honoured(self, host):
        with self.locked(host, 1, {"version": 99, "gpus": [FIRST_UUID], "memory": {"new": "form"}}):
            assert host.has(idle_gpus(2)).mask("--memory", "1G") == "1"

    def test_junk_is_ignored(self, host):
        odd = {"version": 1, "gpus": ["GPU-other"], "pid": 1 << 70, "since": float("nan"), "waiting": True}
        contents = [b"", b"\xff\x00", b"[" * 100_000, b"x" * 5_000_000, [], {"version": 1, "gpus": 3}, odd]
        files = [self.locked(host, n, content) for n, content in enumerate(contents)]
        (host.folder / "precious").write_text("kept")
        (host.claims / f"{10:016x}.claim").symlink_to(host.folder / "precious")
        (host.claims / f"{11:016x}.claim").mkdir()
        os.mkfifo(host.claims / f"{12:016x}.claim")
        (host.claims / "notes.txt").write_text("kept")
        assert "warning" not in host.gpupin("run", "true").stderr
        assert len(host.gpus()) == 8
        assert (host.folder / "precious").read_text() == (host.claims / "notes.txt").read_text() == "kept"
        for file in files:
            file.close()

    def test_the_file_of_a_dead_claim_counts_for_nothing_and_is_removed(self, host):
        self.locked(host, 1, {"version": 1, "gpus": [FIRST_UUID]}).close()
        assert host.has("gpu\n").mask() == "0"
        assert os.listdir(host.claims) == []

    def test_one_that_cannot_be_used_gives_a_warning(self, host):
        host.claims.write_text("a file")
        result = host.gpupin("run", "echo", "ran")
        assert result.stdout == "ran\n"
        assert "warning: cannot use the claims folder" in result.stderr


def test_run_ids_sort_by_time(host):
    ids = [host.gpupin("run", "printenv", "GPUPIN_RUN_ID").stdout for _ in range(3)]
    assert all(earlier < later for earlier, later in pairwise(ids))
