"""gpupin gets PyTorch code onto the GPUs its user meant.

Importing it imports no torch and starts no CUDA: each public name is loaded on first use.
The start-up hooks load it before pytest can, hence: PYTEST_DONT_REWRITE
"""

# Every Python of a job runs this file, so it imports next to nothing, and its syntax is valid on Python 2.7.
import sys

TYPE_CHECKING = False

__version__ = "0.3.0"

_HOMES = {
    "GpupinError": "gpupin.base.errors",
    "Job": "gpupin.in_job.runtime.job",
    "guard": "gpupin.in_job.boot.guard",
    "init": "gpupin.in_job.runtime.job",
    "to_device": "gpupin.in_job.runtime.transfer",
    "backward": "gpupin.in_job.training.splitting.retrying",
    "gather": "gpupin.in_job.training.collectives.gathering",
    "launch": "gpupin.command.notebook",
    "local": "gpupin.in_job.training.engine",
    "no_sync": "gpupin.in_job.training.engine",
    "parallel": "gpupin.in_job.training.parallel.replicas",
    "per_rank": "gpupin.in_job.training.engine",
    "shard": "gpupin.in_job.training.sharding.loaders",
    "sync": "gpupin.in_job.training.parallel.replicas",
    "total": "gpupin.in_job.training.collectives.totals",
    "PinnedGpu": "gpupin.in_job.pin.pinning",
    "pin": "gpupin.in_job.pin.pinning",
}
__all__ = list(_HOMES)

if sys.hexversion < 0x03070000:  # versions.HOOKS, which is too slow to import in every job
    from gpupin.base import versions as _versions

    raise ImportError(str(_versions.HOOKS.shortfall(sys.version_info[:2])) + ". " + _versions.WITHOUT_HOOKS)

if TYPE_CHECKING:
    from gpupin import testing as testing
    from gpupin.base.errors import GpupinError as GpupinError
    from gpupin.command.notebook import launch as launch
    from gpupin.in_job.boot.guard import guard as guard
    from gpupin.in_job.pin.pinning import PinnedGpu as PinnedGpu
    from gpupin.in_job.pin.pinning import pin as pin
    from gpupin.in_job.runtime.job import Job as Job
    from gpupin.in_job.runtime.job import init as init
    from gpupin.in_job.runtime.transfer import to_device as to_device
    from gpupin.in_job.training.collectives.gathering import gather as gather
    from gpupin.in_job.training.collectives.totals import total as total
    from gpupin.in_job.training.engine import local as local
    from gpupin.in_job.training.engine import no_sync as no_sync
    from gpupin.in_job.training.engine import per_rank as per_rank
    from gpupin.in_job.training.parallel.replicas import parallel as parallel
    from gpupin.in_job.training.parallel.replicas import sync as sync
    from gpupin.in_job.training.sharding.loaders import shard as shard
    from gpupin.in_job.training.splitting.retrying import backward as backward
else:

    def __getattr__(name):
        if name not in _HOMES and name != "testing":
            raise AttributeError("module 'gpupin' has no attribute " + repr(name))
        from gpupin.base.requirements import import_public

        if name == "testing":
            return import_public(name, "gpupin.testing")
        value = globals()[name] = getattr(import_public(name, _HOMES[name]), name)
        return value

    def __dir__():
        return sorted(set(__all__) | {"testing", "__version__"})
