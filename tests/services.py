"""Fixtures for the real programs that some tests need: Slurm, a Kubernetes control plane, a Jupyter kernel."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest
from support import PATIENCE, TESTBED, eventually

from gpupin.command.launcher.owner.host import reserve_port


def needs(*programs, root=False):
    """Skip where a real scheduler is missing. CI sets the variable, so that there it fails."""
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    if missing or (root and os.geteuid()):
        (pytest.fail if os.environ.get("REQUIRE_CLUSTERS") else pytest.skip)(f"it needs {missing or 'root'}")


@pytest.fixture(scope="module")
def slurm_cluster():
    """The words that run a command inside it. Its two nodes have networks of their own, and GPUs 6 and 7 free."""
    needs("slurmctld", "munged", "ip", root=True)
    cluster = TESTBED / "slurm-cluster"
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        subprocess.run([cluster, "up", folder, "--separate-hosts"], check=True)
        inside = [cluster, "exec", folder]
        try:
            other = ["sbatch", "-N2", "--gres=gpu:6", "-o", "/dev/null", "--wrap", "sleep 3600"]
            subprocess.run([*inside, *other], check=True)
            eventually(lambda: subprocess.check_output([*inside, "squeue", "-h", "-t", "R"]))
            yield inside
        finally:
            subprocess.run([cluster, "down", folder], check=True)


@pytest.fixture
def kubectl(host):
    needs("kube-apiserver", "kubectl", "etcd", "openssl")
    cluster, folder = TESTBED / "kube-cluster", host.folder / "kube"
    subprocess.run([cluster, "up", folder], check=True)
    host.env |= {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
    yield lambda *words, **options: host.call("kubectl", *words, **options).stdout
    subprocess.run([cluster, "down", folder], check=True)


def scheduled_pods(kubectl):
    def both():
        pods = json.loads(kubectl("get", "pods", "-o", "json"))["items"]
        return [pod["spec"].get("nodeName", "")[:8] for pod in pods] == ["gpu-node"] * 2 and pods

    return eventually(both)


def expanded(text):
    """As the kubelet does it. No variable is defined, so none may be asked for."""
    assert "$(" not in text.replace("$$", "")
    return text.replace("$$", "$")


def run_pods(host, pods):
    """In place of the kubelet and the cluster's DNS. Gives their output."""
    first = min(f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}:29500" for pod in pods)
    jobs = []
    with reserve_port() as port:
        for pod in pods:
            (container,) = pod["spec"]["containers"]
            index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
            env = {entry["name"]: expanded(entry.get("value", index)) for entry in container["env"]}
            words = [
                expanded(word).replace(first, f"127.0.0.1:{port.getsockname()[1]}")
                for word in container["args"]
            ]
            jobs.append(host.spawn(*container["command"], *words, env=env))
        assert [job.finish() for job in jobs] == [0, 0], jobs[0].err
    return jobs[0].out + jobs[1].out


@pytest.fixture
def kernel(host):
    from jupyter_client import KernelManager

    manager = KernelManager(connection_file=str(host.folder / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(
        cwd=host.folder, env={**host.env, "GPUPIN_SIMULATE": "2", "IPYTHONDIR": str(host.folder)}
    )
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(PATIENCE)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run_cell(client, source):
    shown = []

    def collect(message):
        shown.append(message["content"].get("text") or "\n".join(message["content"].get("traceback", [])))

    reply = client.execute_interactive(source, output_hook=collect, timeout=PATIENCE)["content"]
    return reply.get("ename"), re.sub(r"\x1b\[[\d;]*m", "", "".join(shown))
