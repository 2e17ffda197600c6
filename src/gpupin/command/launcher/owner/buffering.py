"""Make C programs write each line at once, so that --stall sees their output.

C's stdio keeps output back until it has a block, unless it goes to a terminal. A terminal would also bring colours,
columns and pagers, so this uses the library of coreutils' `stdbuf`, which changes nothing but the buffering.
"""

import os
import subprocess
from collections.abc import Mapping

_PRELOAD, _MODE = "LD_PRELOAD", "_STDBUF_O"


def line_buffered(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that `stdbuf -oL` would add. There are none if the user has set it up, or it is not installed."""
    if _MODE in env:
        return {}
    try:
        asked = ["stdbuf", "-oL", "printenv", _PRELOAD]
        answer = subprocess.run(
            asked, env={"PATH": os.defpath}, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return {}
    library = os.fsdecode(answer.stdout).strip()
    if not os.path.isfile(library):
        return {}
    return {_PRELOAD: ":".join(filter(None, (env.get(_PRELOAD), library))), _MODE: "L"}
