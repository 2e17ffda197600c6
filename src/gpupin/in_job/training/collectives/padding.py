"""Bring rows that each rank padded to its own length to one length, as one process would have padded them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpupin.base.errors import GpupinError
from gpupin.in_job.training.advice import warn_once

_IGNORE_INDEX = -100  # the padding of labels, which torch's losses skip


def common_row_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """`shapes` include the number of rows. A rank with no rows may have a plain `torch.tensor([])`."""
    first, *others = [list(shape) for shape in shapes if tuple(shape) != (0,)] or [[0]]
    if odd := next((shape for shape in others if len(shape) != len(first)), None):
        raise GpupinError(
            f"gather() cannot join shapes {first} and {odd}",
            fixes=["keep the dimension of the rows, which squeeze() removes from a share of one"],
        )
    return tuple(map(max, zip(first, first, *others, strict=True)))[1:]


def padded(rows: Any, shape: tuple[int, ...], pad: float) -> Any:
    if tuple(rows.shape[1:]) == shape:
        return rows
    result: Any
    if isinstance(rows, Tensor):
        result = rows.new_full((len(rows), *shape), pad)
    else:
        import numpy

        result = numpy.full((len(rows), *shape), pad, rows.dtype)
    if len(rows):
        result[tuple(map(slice, rows.shape))] = rows
    return result


def to_one_shape(parts: Sequence[Any], pad: float | None) -> tuple[Any, ...]:
    shape = common_row_shape([part.shape for part in parts])
    filled = [part for part in parts if all(part.shape)]
    if pad is None:
        pad = _likely_pad(filled) if any(tuple(part.shape[1:]) != shape for part in filled) else 0
    result = [padded(part, shape, pad) for part in parts]
    # An empty part may be of another type, which must not change the type of the rest.
    typed = next((part for part in result if len(part)), result[0])
    return tuple(part if len(part) else typed[:0] for part in result)


def _likely_pad(parts: Sequence[Any]) -> int:
    """It is 0, as in pad_sequence, unless the rows end in the padding of labels."""
    rows = [row for part in parts for row in part.reshape(len(part), -1).tolist()]
    endings = {row[-1] for row in rows}
    if _IGNORE_INDEX in endings:
        return _IGNORE_INDEX
    repeated = {row[-1] for row in rows if len(row) > 2 and row[-1] == row[-2] != row[0]}
    if 0 not in endings and len(repeated) == 1:
        (value,) = repeated
        warn_once(
            f"gather() fills up short rows with 0, but they seem to be padded with {value}. Pass pad={value}"
        )
    return 0
