"""Read a Jupyter notebook."""

import json
from typing import Any, NamedTuple

import webencodings

MAX_MIB = 64


class Cell(NamedTuple):
    is_code: bool
    source: str
    output: str  # what it printed, and its errors


def cells(data: bytes) -> list[Cell]:
    """It raises ValueError unless this is a notebook of format 4."""
    try:
        return [
            Cell(
                cell["cell_type"] == "code",
                "".join(cell.get("source", "")),
                "".join(map(_text, cell.get("outputs", ()))),
            )
            for cell in json.loads(webencodings.decode(data, "utf-8")[0])["cells"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is damaged, or no notebook of format 4") from None


def _text(output: dict[str, Any]) -> str:
    if "ename" in output:
        return "\n".join([*output.get("traceback", ()), f"{output['ename']}: {output.get('evalue')}\n"])
    return "".join(output.get("text", "")) + "\n"
