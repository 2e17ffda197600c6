"""A real API server and scheduler. There is no kubelet, so the pods' commands run here as processes."""

import json
import re

import pytest
import yaml
from services import expanded, run_pods, scheduled_pods
from support import AWKWARD, TRAIN_SHARDED, eventually, trained_together

SUBMIT = ["submit", "k8s", "--nodes", "2", "--gpus", "2", "--image", "trainer:1", "--name", "train"]


@pytest.mark.slow
def test_pods_are_scheduled_train_together_and_take_their_service_along(host, kubectl):
    options = [
        "--cpus",
        "4",
        "--mem",
        "8G",
        "--time",
        "1h",
        "--volume",
        "/tmp:/data:ro",
        "--env",
        "NOTE=$(id) no",
    ]
    options += ["--selector", "nvidia.com/gpu.present=true", "--simulate", "2", "--strict"]
    printed = host.gpupin(*SUBMIT, *options, "--print", TRAIN_SHARDED, *AWKWARD).stdout
    accepted = kubectl("create", "--dry-run=server", "-f", "-", "-o", "jsonpath={..args}", stdin=printed)
    assert list(map(expanded, json.loads(accepted)[-len(AWKWARD) :])) == AWKWARD
    assert "kubectl logs --follow" in host.gpupin(*SUBMIT, *options, TRAIN_SHARDED, *AWKWARD).stderr

    pods, service = scheduled_pods(kubectl), json.loads(kubectl("get", "service", "train", "-o", "json"))
    for pod in pods:
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert {"name": "NOTE", "value": "$$(id) no"} in pod["spec"]["containers"][0]["env"]
    assert trained_together(run_pods(host, pods), 4, AWKWARD) == [("0,1", "cuda:0"), ("0,1", "cuda:1")] * 2

    failed = json.dumps({"status": {"phase": "Failed"}})
    kubectl("patch", "pod", pods[0]["metadata"]["name"], "--subresource=status", "-p", failed)
    eventually(lambda: re.search("BackoffLimitExceeded", kubectl("get", "job", "train", "-o", "json")))
    assert "already exists" in host.refusal(*SUBMIT, "true")
    kubectl("delete", "job", "train")
    eventually(lambda: "train" not in kubectl("get", "services"))

    # With --retries the ranks restart together, and Kubernetes replaces only a pod that it has evicted.
    kubectl("delete", "pods", "--all", "--force", "--ignore-not-found")  # no kubelet confirms their end
    script = "echo $RANK.$TORCHELASTIC_RESTART_COUNT; [ $RANK.$TORCHELASTIC_RESTART_COUNT != 3.0 ]"
    host.gpupin(*SUBMIT, "--simulate", "2", "--retries", "2", "sh", "-c", script)
    evicted, other = pods = scheduled_pods(kubectl)
    assert {"0.1", "1.1", "2.1", "3.1"} <= set(run_pods(host, pods).split())

    def fail(pod, **status):
        exited = {"name": "job", "state": {"terminated": {"exitCode": 1}}}
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": [exited], **status}})
        kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)

    fail(evicted, conditions=[{"type": "DisruptionTarget", "status": "True"}])
    eventually(lambda: len(json.loads(kubectl("get", "pods", "-o", "json"))["items"]) == 3)
    fail(other)
    eventually(lambda: '"reason": "PodFailurePolicy"' in kubectl("get", "job", "train", "-o", "json"))


@pytest.mark.slow
def test_a_lone_pod_on_a_dead_node_is_replaced(host, kubectl):
    """No kubelet confirms the pod's end here, which is just how a dead node behaves."""

    def pods():
        return json.loads(kubectl("get", "pods", "-o", "json"))["items"]

    host.gpupin("submit", "k8s", "--image=a", "--retries=2", "true")
    (first,) = eventually(lambda: [pod for pod in pods() if "nodeName" in pod["spec"]])
    kubectl("delete", "pod", first["metadata"]["name"], "--wait=false")
    (second,) = eventually(lambda: [pod for pod in pods() if "deletionTimestamp" not in pod["metadata"]])
    (failures,) = (entry for entry in second["spec"]["containers"][0]["env"] if "FAILURES" in entry["name"])
    assert (
        second["metadata"]["annotations"][failures["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]] == "1"
    )


def start_pod(host, *words, failures="0"):
    printed = host.gpupin("submit", "k8s", "--print", "--image=a", *words).stdout
    pod = yaml.safe_load(printed)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {entry["name"]: entry.get("value", failures) for entry in container.get("env", ())}
    env["JOB_COMPLETION_INDEX"] = "0"
    return pod, host.spawn(*container["command"], *map(expanded, container["args"]), env=env)


@pytest.mark.parametrize("options", [[], ["--retries=2"], ["--once"]])
def test_an_evicted_pod_gets_its_grace_and_does_not_succeed(host, options):
    saves = "trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.1; done"
    pod, job = start_pod(host, "--grace=5m", *options, "sh", "-c", saves)
    job.expect("ready").terminate()
    assert (job.finish(), job.out) == (143, "ready\nsaved\n")
    assert pod["terminationGracePeriodSeconds"] == 310


@pytest.mark.slow
def test_a_replacement_waits_for_the_old_pods_checkpoint_and_knows_its_count(host):
    _, job = start_pod(
        host, "--retries=2", "--grace=0s", "printenv", "TORCHELASTIC_RESTART_COUNT", failures="2"
    )
    assert job.expect("may still be saving").out == ""
    assert (job.finish(), job.out) == (0, "2\n")
