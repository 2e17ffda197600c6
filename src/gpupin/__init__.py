"""gpupin gets PyTorch code onto the GPUs its user meant.

Importing it imports no torch and starts no CUDA: each public name is loaded on first use.
The start-up hooks load it before pytest can, hence: PYTEST_DONT_REWRITE
"""

# Every Python of a job runs this file, so it imports next to nothing, and its syntax is valid on Python 2.7.
import sys

TYPE_CHECKING = False

__version__ = "0.3.0"

_HOMES = {
    "GpupinError": "gpupin.errors",
    "Job": "gpupin.runtime.job",
    "guard": "gpupin.boot.guard",
    "init": "gpupin.runtime.job",
    "to_device": "gpupin.runtime.transfer",
    "backward": "gpupin.training.oom_split",
    "gather": "gpupin.training.gathering",
    "launch": "gpupin.notebook",
    "local": "gpupin.training.engine",
    "no_sync": "gpupin.training.engine",
    "parallel": "gpupin.training.replicas",
    "per_rank": "gpupin.training.engine",
    "shard": "gpupin.training.sharding",
    "sync": "gpupin.training.replicas",
    "total": "gpupin.training.totals",
    "PinnedGpu": "gpupin.pinning",
    "pin": "gpupin.pinning",
}
__all__ = list(_HOMES)

if sys.hexversion < 0x03070000:  # versions.HOOKS, which is too slow to import in every job
    from gpupin import versions as _versions

    raise ImportError(str(_versions.HOOKS.shortfall(sys.version_info[:2])) + ". " + _versions.WITHOUT_HOOKS)

if TYPE_CHECKING:
    from gpupin import testing as testing
    from gpupin.boot.guard import guard as guard
    from gpupin.errors import GpupinError as GpupinError
    from gpupin.notebook import launch as launch
    from gpupin.pinning import PinnedGpu as PinnedGpu
    from gpupin.pinning import pin as pin
    from gpupin.runtime.job import Job as Job
    from gpupin.runtime.job import init as init
    from gpupin.runtime.transfer import to_device as to_device
    from gpupin.training.engine import local as local
    from gpupin.training.engine import no_sync as no_sync
    from gpupin.training.engine import per_rank as per_rank
    from gpupin.training.gathering import gather as gather
    from gpupin.training.oom_split import backward as backward
    from gpupin.training.replicas import parallel as parallel
    from gpupin.training.replicas import sync as sync
    from gpupin.training.sharding import shard as shard
    from gpupin.training.totals import total as total
else:

    def __getattr__(name):
        if name not in _HOMES and name != "testing":
            raise AttributeError("module 'gpupin' has no attribute " + repr(name))
        from gpupin.requirements import import_public

        if name == "testing":
            return import_public(name, "gpupin.testing")
        value = globals()[name] = getattr(import_public(name, _HOMES[name]), name)
        return value

    def __dir__():
        return sorted(set(__all__) | {"testing", "__version__"})
