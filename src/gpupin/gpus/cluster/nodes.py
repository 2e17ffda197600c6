"""A job with one gpupin on each node, where the user, an Indexed Job or Kubeflow has numbered the nodes."""

import re
from collections.abc import Mapping

from gpupin.base.errors import bad_usage
from gpupin.gpus.cluster.task_group import TaskGroup
from gpupin.gpus.cluster.torchrun import Rank

MAX_NODES = 1 << 16


def parse_master(text: str) -> tuple[str, int]:
    match = re.fullmatch(
        r"(?:([A-Za-z0-9][\w.-]{0,252})|\[([0-9a-fA-F:.]{2,45})\]):([0-9]{1,5})", text, re.ASCII
    )
    if not match or not 0 < int(match[3]) < 65536:
        raise bad_usage(
            f"--master takes the host of node 0 and a port, not {text[:80]!r}", "--master node0:29500"
        )
    return match[1] or match[2], int(match[3])


def task_group(
    env: Mapping[str, str], nodes: int | None, node_rank: int | None, master: tuple[str, int] | None
) -> TaskGroup | None:
    """The options come first, and the variables fill in what they leave out."""
    if nodes is None and "PET_NNODES" in env:
        fewest, _, most = env["PET_NNODES"].partition(":")
        if not fewest.isdecimal() or most not in ("", fewest):
            raise bad_usage(
                f"PET_NNODES={env['PET_NNODES'][:80]} is no fixed number", "gpupin run torchrun ..."
            )
        nodes = int(fewest)
    if nodes is None and node_rank is not None:
        raise bad_usage("--node-rank goes with --nodes")
    if nodes is None:
        return None
    index = env.get("PET_NODE_RANK") or env.get("JOB_COMPLETION_INDEX", "")
    if node_rank is None and index.isdecimal():
        node_rank = int(index)
    if not 1 <= nodes <= MAX_NODES or not 0 <= (node_rank or 0) < nodes:
        raise bad_usage(
            f"--nodes takes a count from 1 to {MAX_NODES}, and --node-rank a number from 0 to one below it"
        )
    if nodes == 1:
        return None
    if master is None and "PET_MASTER_ADDR" in env:
        master = parse_master(f"{env['PET_MASTER_ADDR']}:{env.get('PET_MASTER_PORT', 29500)}")
    if node_rank is None or master is None:
        example = f"--nodes {nodes} --node-rank 0 --master node0:29500, and the same with rank 1 on the next"
        raise bad_usage(f"{nodes} nodes each need --node-rank and --master", example)
    task = Rank(node_rank, 0, nodes, 1, node_rank, nodes, *master)
    return TaskGroup(task, f"{master[0].replace(':', '_')[:100]}-{master[1]}", started_apart=True)
