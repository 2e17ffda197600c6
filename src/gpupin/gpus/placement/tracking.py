"""Follow a request's pool while the job waits, through lost GPUs and errors of the driver.

The pool is fixed by UUID at the first look. Numbers can change when a GPU disappears, and reading `--on` or the mask
again could then lead to a GPU that was never meant. Everything else, the numbers included, is from the latest look.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpupin.base.errors import GpupinError
from gpupin.base.text import printable, say
from gpupin.gpus.devices.inventory import look, look_again
from gpupin.gpus.devices.model import Gpu, Machine
from gpupin.gpus.placement.request import Request

# How many seconds a waiter endures trouble that keeps its request from being met.
_PATIENCE_WITH_LOSS = 10.0
_PATIENCE_WITH_ERRORS = 300.0  # long enough to reload the driver


class TrackedPool:
    def __init__(
        self, request: Request, env: Mapping[str, str], machine: Machine, pool: Sequence[Gpu]
    ) -> None:
        self.machine = machine
        self.gpus = list(pool)  # one that cannot be read any more stays here, with a `problem`
        self.trouble: list[str] = []  # why the request cannot be met at present, even if all jobs ended
        self._request = request
        self._env = env
        self._trouble_began = 0.0

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(gpu.uuid for gpu in self.gpus)

    @property
    def everything(self) -> list[Gpu]:
        """All GPUs of the machine, and those of the pool that have vanished from it."""
        return list({gpu.uuid: gpu for gpu in (*self.machine.gpus, *self.gpus) if gpu.uuid}.values())

    def glance(self) -> None:
        """Like `refresh`, for a waiter that polls. While all is well it leaves the GPUs outside the pool asleep."""
        with suppress(GpupinError):
            now = {gpu.uuid: gpu for gpu in look_again(self._env, self.gpus) if not gpu.problem}
            if not self.trouble and len(now) == len(self.gpus):
                self.gpus = [now[gpu.uuid] for gpu in self.gpus]
                return
        self.refresh()

    def refresh(self) -> None:
        """Look at the GPUs again. Raise GpupinError once the request can never be met."""
        try:
            self.machine = self._look()
        except GpupinError as error:
            self.gpus = [gpu._replace(problem=error.summary, may_recover=True) for gpu in self.gpus]
        else:
            now = {gpu.uuid: gpu for gpu in self.machine.gpus}
            self.gpus = [now.get(gpu.uuid) or self._vanished(gpu) for gpu in self.gpus]

        usable = [gpu for gpu in self.gpus if not gpu.problem]
        if len(usable) >= (self._request.count or len(self.gpus)):
            self.trouble = []
            return
        trouble = [f"{gpu}: {gpu.problem}" for gpu in self.gpus if gpu.problem]
        if not self.trouble:
            say(printable(f"still waiting, in case this passes: {trouble[0]}"))
            self._trouble_began = time.monotonic()
        self.trouble = trouble
        may_recover = any(gpu.may_recover for gpu in self.gpus)
        patience = _PATIENCE_WITH_ERRORS if may_recover else _PATIENCE_WITH_LOSS
        if time.monotonic() - self._trouble_began > patience:
            self._give_up_on_unusable(usable)

    def _look(self) -> Machine:
        """Links are slow to read and are keyed by the GPUs' numbers, so they are kept while those stay."""
        machine = look(self._env)
        if [gpu.uuid for gpu in machine.gpus] == [gpu.uuid for gpu in self.machine.gpus]:
            return machine._replace(links=self.machine.links)
        return look(self._env, links=True) if self.machine.links else machine

    def _vanished(self, gpu: Gpu) -> Gpu:
        """A GPU that cannot be read has no UUID, so its problem is found by its number."""
        for other in self.machine.gpus:
            if other.index == gpu.index and not other.uuid:
                return gpu._replace(problem=other.problem, may_recover=other.may_recover)
        return gpu._replace(problem="the driver no longer lists it", may_recover=False)

    def _give_up_on_unusable(self, usable: list[Gpu]) -> None:
        """`--gpus all` goes on with the GPUs that are left. Any other request fails."""
        if self._request.count or self._request.on or not usable:
            fixes = ["gpupin doctor, to check the driver and the GPUs"]
            raise GpupinError(f"the request for {self._request} can no longer be met", self.trouble, fixes)
        for line in self.trouble:
            say(printable(f"leaving out {line}"))
        self.gpus, self.trouble = usable, []
