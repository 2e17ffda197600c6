"""Short summaries of large tensors, which can be compared between runs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpupin.in_job.recording.steps import Sketch

_WIDTH = 251  # of a sketch. It is prime, so that it shares no period with a tensor's rows
_CHUNK = _WIDTH << 14


def _real_values(tensor: Any) -> Tensor:
    values: Tensor = tensor.detach().to_dense()
    return (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)


@torch.no_grad()
def sketches(named: Iterable[tuple[str, Any]]) -> dict[str, Sketch]:
    """Tensors of one name, as in two models of one class, are added up. Their order may differ between runs."""
    sums: dict[str, tuple[int, Any]] = {}
    for name, tensor in named:
        values = _real_values(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)
        size, sketch = sums.get(name, (0, torch.zeros(_WIDTH, dtype=torch.float64, device="cpu")))
        generator = torch.Generator().manual_seed(0)
        for chunk in values.split(_CHUNK):
            rows = nn.functional.pad(chunk.cpu().double(), (0, -len(chunk) % _WIDTH)).view(-1, _WIDTH)
            signs = torch.randint(2, (len(rows), 1), generator=generator, device="cpu") * 2 - 1
            sketch += (rows * signs).sum(0)
        sums[name] = size + len(values), sketch
    return {name: Sketch(size, sketch.tolist()) for name, (size, sketch) in sums.items()}


@torch.no_grad()
def folded(tensor: Any) -> Tensor:
    """A cruder sketch, which stays on the tensor's device. It is cheap enough for each gradient of each backward."""
    values = _real_values(tensor.to_local() if hasattr(tensor, "to_local") else tensor)
    return nn.functional.pad(values, (0, -len(values) % _WIDTH)).view(-1, _WIDTH).sum(0, dtype=torch.float64)
