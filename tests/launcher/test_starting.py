"""What a job's processes are given: command, environment, streams."""

import json
import sys

import pytest
from support import SCRIPTS

from gpupin.command.launcher.owner.host import usable_cores
from gpupin.gpus.cluster.torchrun import Rank, rank_variables

SHOW = "import json, os, sys; print(json.dumps({'argv': sys.argv[1:], **os.environ}))"


def ranks(result):
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda env: env.get("RANK"))


def test_run_sets_the_mask_and_no_rank_variables(host):
    result = host.gpupin("run", "--on", "6,2", host.script(SHOW))
    (env,) = ranks(result)
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("6,2", "PCI_BUS_ID")
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "OMP_NUM_THREADS"} & set(env)
    assert "cuda:1 = GPU 2 (Tesla V100-SXM2-32GB), 31.7 GiB free" in result.stderr


def test_launch_gives_each_rank_torchruns_variables(host):
    result = host.gpupin("launch", "--on", "6,5", host.script(SHOW))
    first, second = ranks(result)
    expected = {
        "CUDA_VISIBLE_DEVICES": "5,6",
        "RANK": "1",
        "LOCAL_RANK": "1",
        "GPUPIN_LOCAL_RANK": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        **{name: first[name] for name in ("MASTER_PORT", "GPUPIN_RUN_ID", "TORCHELASTIC_RUN_ID")},
    }
    assert {name: second[name] for name in expected} == expected
    assert "rank 1: cuda:1 = GPU 6 (Tesla V100-SXM2-32GB), 31.7 GiB free" in result.stderr


def test_isolate_shows_each_rank_only_its_gpu(host):
    result = host.gpupin("launch", "--on", "5,6", "--isolate", host.script(SHOW), "{local_rank}")
    seen = [
        (e["CUDA_VISIBLE_DEVICES"], e["LOCAL_RANK"], e["GPUPIN_LOCAL_RANK"], e["argv"]) for e in ranks(result)
    ]
    assert seen == [("5", "0", "0", ["0"]), ("6", "0", "1", ["0"])]


def test_cpu_hides_the_gpus_and_needs_no_driver(host):
    result = host.has("no-driver").gpupin("launch", "--cpu", "--nproc", "3", "--quiet", host.script(SHOW))
    assert [(env["RANK"], env["CUDA_VISIBLE_DEVICES"]) for env in ranks(result)] == [(r, "") for r in "012"]
    assert [line for line in result.stderr.splitlines() if "3 ranks share" not in line] == []


def test_the_dry_run_is_the_plan_that_runs(host):
    words = ["launch", "--gpus", "2", "--run-id", "x", host.script(SHOW)]
    plan = host.plan(*words)
    assert plan["world_size"] == 2
    assert [(r["rank"], r["local_rank"], r["gpus"][0]["index"]) for r in plan["ranks"]] == [
        (0, 0, 5),
        (1, 1, 6),
    ]
    for planned, real in zip(plan["ranks"], ranks(host.gpupin(*words)), strict=True):
        ports = [f"port={env['MASTER_PORT']}" for env in (real, planned["env"])]
        real["GPUPIN_JOB_INFO"] = real["GPUPIN_JOB_INFO"].replace(*ports)
        differ = {name for name, value in planned["env"].items() if real[name] != value}
        assert differ <= {"MASTER_PORT"}


def test_placeholders_are_filled_and_other_text_stays(host):
    filled = ["--local_rank={local_rank}", "{rank}/{nproc}", "out-{run_id}", "{{rank}}", "{port}"]
    kept = ['{"a": {"b": 1}}', "{}", "{other}", "{{other}}", "${rank}", "$(id) *", "", "--", "--gpus", "a\nb"]
    env = ranks(host.gpupin("launch", "--gpus", "2", "--run-id", "r7", host.script(SHOW), *filled, *kept))[1]
    assert env["argv"] == ["--local_rank=1", "1/2", "out-r7", "{rank}", env["MASTER_PORT"], *kept]


@pytest.mark.parametrize("start", [["-m", "show"], ["--", "-m", "show"], ["--", "show.py"]])
def test_modules_and_scripts_run_with_python(host, start):
    host.script(SHOW, "show.py")
    assert ranks(host.gpupin("run", *start, "-x", "--", "y"))[0]["argv"] == ["-x", "--", "y"]


def test_scripts_run_with_the_active_environments_python(host):
    host.call(sys.executable, "-m", "venv", "--without-pip", "other")
    script = host.script("import sys; print(sys.prefix)")
    other = str(host.folder / "other")
    assert host.gpupin("run", script, VIRTUAL_ENV=other).stdout.strip() == other
    assert (
        host.gpupin("run", script, CONDA_PREFIX=other, CONDA_DEFAULT_ENV="base").stdout.strip() == sys.prefix
    )


def test_threads_are_divided_unless_the_user_set_them(host):
    words = ["launch", "--gpus", "2", "printenv", "OMP_NUM_THREADS"]
    assert host.gpupin(*words).stdout.split() == [str(max(1, usable_cores() // 2))] * 2
    assert host.gpupin(*words, OMP_NUM_THREADS="7").stdout.split() == ["7", "7"]


def test_jobs_started_together_get_different_ports(host):
    words = "launch", "--cpu", "--quiet", "sh", "-c", "echo port {port}; exec sleep 600"
    jobs = [host.start(*words) for _ in range(12)]
    assert len({job.expect("port").out for job in jobs}) == 12


def test_only_the_first_rank_reads_stdin(host):
    result = host.gpupin("launch", "--gpus", "2", "sh", "-c", 'echo "$RANK:$(cat)"', stdin="text")
    assert sorted(result.stdout.split()) == ["0:text", "1:"]


def test_inherited_files_reach_the_job_and_gpupins_own_do_not(host):
    listing = host.call("bash", "-c", "gpupin launch sh -c 'ls /proc/$$/fd; cat <&7' 7<<<given").stdout
    assert listing.split() == ["0", "1", "2", "7", "given"]


def test_closed_streams_do_no_harm(host):
    host.call("sh", "-c", "gpupin launch sh -c 'echo x; touch ran' <&- >&- 2>&-")
    assert (host.folder / "ran").exists()


def test_commands_that_cannot_start_exit_as_in_a_shell(host):
    assert "command not found" in host.refusal("run", "--on", "0", "--wait", "nosuch", status=127)
    assert "no such file" in host.refusal("run", "nosuch.py", status=127)
    host.script("echo hi", "plain.sh")
    assert "bash ./plain.sh" in host.refusal("run", "./plain.sh", status=126)
    assert "without quotes" in host.refusal("run", "python train.py", status=127)
    assert "no such file" in host.refusal("launch", "--gpus", "2", "./nosuch{rank}", status=127)


def test_launch_inside_a_rank_is_that_rank(host):
    inner = ["gpupin", "launch", "--gpus", "all", host.script(SHOW), "{{rank}}"]
    seen = ranks(host.gpupin("launch", "--on", "5,6", *inner))
    assert [(e["RANK"], e["CUDA_VISIBLE_DEVICES"], e["argv"]) for e in seen] == [
        (r, "5,6", [r]) for r in "01"
    ]


@pytest.mark.slow
def test_launch_inside_a_rank_of_torchrun_is_that_rank(host):
    torchrun = [
        SCRIPTS / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
    ]
    first, second = ranks(
        host.call(*torchrun, "gpupin", "launch", "--on", "2,6", "--isolate", host.script(SHOW))
    )
    assert [(env["RANK"], env["CUDA_VISIBLE_DEVICES"]) for env in (first, second)] == [("0", "2"), ("1", "6")]
    assert first["GPUPIN_RUN_ID"] == second["GPUPIN_RUN_ID"]


def test_a_rank_of_torchrun_takes_no_busy_gpu_that_it_did_not_name(host):
    def rank_0_of(size):
        return rank_variables(Rank(0, 0, size, size, 0, 1, "127.0.0.1", 29500), "none")

    assert host.plan("launch", "true", **rank_0_of(1))["ranks"][0]["gpus"][0]["index"] == 2
    assert "GPU 0 (Tesla V100-SXM2-32GB): busy" in host.refusal("launch", "true", **rank_0_of(2))


def test_launch_inside_a_rank_does_not_swap_cpu_and_gpus_unasked(host):
    inner = host.gpupin("launch", "gpupin", "launch", "--cpu", "printenv", "CUDA_VISIBLE_DEVICES")
    assert inner.stdout == "\n"
    assert "--cpu" in host.refusal("launch", "--cpu", "gpupin", "launch", "--gpus", "2", "echo", "ran")


def test_a_script_with_a_bad_first_line_is_not_called_missing(host):
    (host.folder / "dos.sh").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    (host.folder / "dos.sh").chmod(0o755)
    assert "interpreter" in host.refusal("run", "./dos.sh", status=126)


def test_ranks_order_a_set_of_names_alike(host):
    words = ("launch", "--cpu", "--nproc", "2", host.script("print(hash('cat'))"))
    assert len(set(host.gpupin(*words).stdout.split())) == 1
    assert "PYTHONHASHSEED" not in host.plan(*words, PYTHONHASHSEED="random")["ranks"][0]["env"]
