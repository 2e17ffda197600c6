"""What happens in place of the hooks in a Python that is too old for them, such as 2.7 or 3.6.

Nothing of gpupin can be imported there. So sitecustomize runs versions.py and then this file in one namespace, and
this file writes to the keeper's pipe itself, in the format of channel.py.
"""

import os
import sys

PYTHON = sys.version_info[:2]


def tell_keeper(kind, text):
    path, _, inode = os.environ.get("GPUPIN_CHANNEL", "").partition("=")
    try:
        if os.readlink(path) != "pipe:[" + inode + "]":
            return False
        with open(path, "wb", 0) as pipe:
            pipe.write(" ".join([str(os.getpid()), kind, text + "\0"]).encode())
    except EnvironmentError:
        return False
    return True


class Refusals:
    """An import finder that explains two imports that cannot work."""

    def find_module(self, name, path=None):
        if name == "gpupin":
            return self  # Python 2.7 would swallow an ImportError that a finder raises
        if name == "torch" and os.environ.get("GPUPIN_SIMULATE"):
            # Without the simulator, torch would train on the CPU or on somebody else's real GPUs.
            shortfall = SIMULATOR.shortfall(PYTHON)
            if not tell_keeper("stop", "\nfix ".join([shortfall] + WITHOUT_SIMULATOR)):
                sys.stderr.write("gpupin: " + shortfall + "\n")
            os._exit(1)

    def load_module(self, name):
        raise ImportError(HOOKS.shortfall(PYTHON) + ". " + WITHOUT_HOOKS)


sys.meta_path.insert(0, Refusals())
tell_keeper("old-python", HOOKS.shortfall(PYTHON))
