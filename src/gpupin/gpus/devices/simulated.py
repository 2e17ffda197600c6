"""Read the description of a simulated machine: `8`, `2x16GiB`, or a TOML file."""

import json
import os
import re
from typing import Any

from gpupin.base.errors import GpupinError, bad_usage
from gpupin.base.text import listed
from gpupin.base.toml import read_toml
from gpupin.base.units import GIB, parse_size
from gpupin.gpus.devices.model import Gpu, Machine

MAX_GPUS = 64  # as many as torch can count
_MAX_FILE = 64 * 1024
_DEFAULT_MEMORY = 16 * GIB
_KEYS = ("name", "memory", "used", "count")
_SHORT_FORM = re.compile(r"([0-9]{1,9})(?:\s*[x*]\s*(.+))?", re.IGNORECASE)


def self_contained(spec: str) -> str:
    """Check the description, and return it in a form that needs no file and so fits in a job's environment."""
    simulated_machine(spec)
    return spec if _SHORT_FORM.fullmatch(spec.strip()) else json.dumps(_tables(spec))


def simulated_machine(spec: str) -> Machine:
    gpus: list[Gpu] = []
    for table in _tables(spec):
        name, total, used, number = _read_table(table)
        if len(gpus) + number > MAX_GPUS:
            raise bad_usage(f"at most {MAX_GPUS} GPUs can be simulated")
        for index in range(len(gpus), len(gpus) + number):
            uuid = f"GPU-{index:02}51a1a7-0000-4000-8000-{index:012}"
            gpus.append(Gpu(index, uuid, name, None, total, used, total - used, None, (8, 0), ()))
    if not gpus:
        raise bad_usage("the simulated machine has no GPUs", "--cpu, for none")
    return Machine(tuple(gpus), simulated=True)


def _tables(spec: str) -> list[Any]:
    if short := _SHORT_FORM.fullmatch(spec.strip()):
        return [{"count": int(short[1]), **({"memory": short[2]} if short[2] else {})}]
    if spec.startswith("[{"):
        try:
            return list(json.loads(spec))
        except (ValueError, RecursionError):
            pass
    if not spec.endswith(".toml") and not os.path.exists(spec):
        raise bad_usage(
            f"cannot simulate {spec[:80]!r}", "a count (8), a count and a size (2x16GiB), or FILE.toml"
        )
    document = read_toml(spec, _MAX_FILE)
    tables = document.pop("gpu", None)
    if document or not isinstance(tables, list):
        extra = f", and not {listed(document)}" if document else ""
        raise bad_usage(f"{spec} must hold [[gpu]] tables{extra}")
    return tables


def _read_table(table: Any) -> tuple[str, int, int, int]:
    if not isinstance(table, dict) or set(table) - set(_KEYS):
        raise _bad_table(table, f"its keys are {listed(_KEYS)}")
    name, number = table.get("name", "Simulated GPU"), table.get("count", 1)
    if not isinstance(name, str) or not 0 < len(name) <= 80:
        raise _bad_table(table, "the name must be text of at most 80 characters")
    if type(number) is not int or number < 0:
        raise _bad_table(table, "the count must be a whole number")
    total = parse_size(str(table["memory"])) if "memory" in table else _DEFAULT_MEMORY
    used = parse_size(str(table.get("used", 0)), allow_zero=True)
    if used > total:
        raise _bad_table(table, "more is used than there is memory")
    return name, total, used, number


def _bad_table(table: Any, reason: str) -> GpupinError:
    return bad_usage(f"cannot simulate the GPU {str(table)[:200]}: {reason}")
