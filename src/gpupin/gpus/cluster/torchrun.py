"""torchrun's rank variables. gpupin writes them for its own ranks, and reads them in the ranks of any launcher."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupin.base import variables


class Rank(NamedTuple):
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node_rank: int
    nodes: int
    master_addr: str
    master_port: int


def rank_variables(rank: Rank, run_id: str) -> dict[str, str]:
    values = {
        "RANK": rank.rank,
        "LOCAL_RANK": rank.local_rank,
        "WORLD_SIZE": rank.world_size,
        "LOCAL_WORLD_SIZE": rank.local_world_size,
        "GROUP_RANK": rank.node_rank,
        "GROUP_WORLD_SIZE": rank.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank.rank,
        "ROLE_WORLD_SIZE": rank.world_size,
        "MASTER_ADDR": rank.master_addr,
        "MASTER_PORT": rank.master_port,
        # Lightning trusts the other variables only when it sees this one.
        "TORCHELASTIC_RUN_ID": run_id,
        variables.RESTART_COUNT: 0,
        variables.MAX_RESTARTS: 0,
        # Rank 0 hosts the store, so the supervisor needs no torch.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in values.items()}


def current_rank(env: Mapping[str, str]) -> Rank | None:
    """The rank that this process is, if torchrun or `gpupin launch` started it or an ancestor."""
    return read_rank(env) if "TORCHELASTIC_RUN_ID" in env else None


def read_rank(env: Mapping[str, str]) -> Rank | None:
    """The rank that these variables describe, whoever set them."""
    try:
        return Rank(
            rank=int(env["RANK"]),
            local_rank=int(env.get(variables.LOCAL_RANK) or env.get("LOCAL_RANK", "0")),
            world_size=int(env["WORLD_SIZE"]),
            local_world_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
            node_rank=int(env.get("GROUP_RANK", 0)),
            nodes=int(env.get("GROUP_WORLD_SIZE", 1)),
            master_addr=env["MASTER_ADDR"],
            master_port=int(env["MASTER_PORT"]),
        )
    except (KeyError, ValueError):
        return None
