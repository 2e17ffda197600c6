"""What the start-up hooks add to a Python's start, and `guard` to a call."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from unittest import mock

import gpupin
from gpupin.command.launcher.keeper.inbox import Inbox

STARTS = 300


def start_up() -> None:
    compileall.compile_dir(gpupin.__path__[0], quiet=1)
    dry_run = [
        sys.executable,
        "-m",
        "gpupin",
        "launch",
        "--simulate",
        "2",
        "--gpus",
        "2",
        "--dry-run",
        "--json",
    ]
    added = json.loads(subprocess.check_output([*dry_run, "true"]))["ranks"][1]["env"]
    del added["GPUPIN_SIMULATE"]
    hooked = {**os.environ, **added, "GPUPIN_CHANNEL": Inbox().address}
    bare = {name: value for name, value in hooked.items() if name != "PYTHONPATH"}

    def first_line_after(env: dict[str, str]) -> float:
        start = time.monotonic()
        return (
            float(
                subprocess.check_output(
                    [sys.executable, "-c", "import time; print(time.monotonic())"], env=env
                )
            )
            - start
        )

    extra = statistics.median(first_line_after(hooked) - first_line_after(bare) for _ in range(STARTS))
    print(f"the hooks delay a rank's first line by {extra * 1000:.2f} ms")


def guarded_call() -> None:
    """With torch's device switch, which needs a GPU, replaced by a call that does nothing."""
    import torch

    def kernel(*args: object) -> None:
        pass

    def switched(*args: object) -> None:
        previous = torch.cuda._exchange_device(0)
        kernel(*args)
        torch.cuda._maybe_exchange_device(previous)

    x, guarded = torch.ones(1), gpupin.guard(kernel)
    # Attributes of the same cost as is_cuda and get_device, which make a CPU tensor pass for one on cuda:1.
    with (
        mock.patch.multiple(
            torch.Tensor, is_cuda=torch._C.TensorBase.is_cpu, get_device=torch._C.TensorBase.dim
        ),
        mock.patch.multiple(torch.cuda, _exchange_device=abs, _maybe_exchange_device=abs),
    ):
        for name, args in (
            ("4 tensors, 4 numbers", (x, x, x, x, 1, 2, 0.5, True)),
            ("nested", ([x, x], {"a": x})),
        ):
            plain, wrapped = (
                min(timeit.repeat(partial(f, *args), number=20_000)) / 20_000 for f in (switched, guarded)
            )
            print(f"guard adds {(wrapped - plain) * 1e6:.2f} microseconds to a call ({name})")


if __name__ == "__main__":
    start_up()
    guarded_call()
