"""Describe a dataset, so that the ranks can tell whether they have the same one.

No sample is loaded for this: that would draw random numbers, and open files that the loader's workers would inherit.
The dataset's own attributes are looked at instead, such as its tensors, its arrays and its list of files.
"""

import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from gpupin.in_job.runtime.lockstep import digest
from gpupin.in_job.training import comparing

_DEPTH, _MAX_PARTS = 6, 64
_WHOLE_BYTES = 16 << 20  # of a larger array, and of a long list, only some rows are read
_ROWS, _ITEMS = 64, 4096


def describe(loader: "DataLoader[Any]") -> str:
    """What must be equal for the ranks to divide the same batches."""
    dataset: Any = loader.dataset
    text = f"{len(dataset) if hasattr(dataset, '__len__') else 'a stream of'} samples"
    while isinstance(dataset, Subset):
        indices: Any = dataset.indices
        text += f", subset {digest(indices.tolist() if hasattr(indices, 'tolist') else indices):08x}"
        dataset = dataset.dataset
    return f"{text}, in batches of {loader.batch_size}"


def fingerprints(dataset: Any) -> dict[str, Any]:
    """A checksum for each attribute that holds data, by its path."""
    parts = _parts("dataset", dataset, -1, _DEPTH)
    return dict(part for part, _ in zip(parts, range(_MAX_PARTS), strict=False))


def fingerprint(value: Any) -> Any:
    """A checksum of one value in a sample or a batch."""
    if isinstance(value, Tensor):
        return comparing.checksums([value]) if value.layout == torch.strided else value.shape
    if hasattr(value, "tobytes"):  # arrays and images
        return digest(value.tobytes()[:4096])
    return value if isinstance(value, (int, float, str, bytes)) else None


def _parts(path: str, value: Any, length: int, depth: int) -> Iterator[tuple[str, Any]]:
    """`length` is that of the dataset which has this value."""
    if type(value).__name__ in ("DataFrame", "Series"):
        value = value.iloc[_spread(len(value), _ITEMS)].to_numpy()
    if isinstance(value, Tensor) or type(value).__name__ in ("ndarray", "memmap"):
        yield path, _of_array(value)
    elif isinstance(value, (list, tuple, range)) and (len(value) == length or length < 0):
        yield path, digest([_of_item(item) for item in value[_spread(len(value), _ITEMS)]])
    elif depth and isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_PARTS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(f"{path}[{key!r}]", item, length, depth - 1)
    elif type(value).__module__.startswith("datasets.") and hasattr(value, "with_format"):  # Hugging Face's
        yield path, digest(value.with_format("arrow")[_spread(len(value), _ROWS)].to_pylist())
    elif depth and hasattr(value, "__dict__") and (isinstance(value, Dataset) or length < 0):
        own_length = len(value) if hasattr(value, "__len__") else 0
        for name, item in vars(value).items():
            if "cache" not in name.lower():  # each rank fills a cache with its own samples
                yield from _parts(f"{path}.{name}", item, own_length, depth - 1)


def _spread(length: int, count: int) -> slice:
    return slice(None, None, max(1, length // count))


def _of_array(array: Any) -> Any:
    if isinstance(array, Tensor) and (array.layout != torch.strided or array.is_meta or array.is_quantized):
        return None
    shape = tuple(array.shape)
    while array.nbytes > _WHOLE_BYTES:
        array = array[_spread(len(array), _ROWS)] if len(array) >= 2 * _ROWS else array[len(array) // 2]
    if isinstance(array, Tensor):
        values = array.detach().cpu().contiguous().view(-1).view(torch.uint8)
        rows = values[: len(values) // _ROWS * _ROWS].view(_ROWS, len(values) // _ROWS)
        return shape, digest((rows.sum(1).tolist(), values[-_ROWS:].tolist()))
    if array.dtype.kind in "OUS":
        return shape, digest([_of_item(item) for item in array.ravel()[_spread(array.size, _ITEMS)].tolist()])
    return shape, zlib.crc32(array.tobytes())


def _of_item(item: Any, depth: int = 2) -> Any:
    if isinstance(item, (str, os.PathLike)):
        return os.path.basename(item)  # each machine may have its own copy of the files
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, (list, tuple)):
        return [_of_item(each, depth - 1) for each in item[:8]] if depth else None
    if isinstance(item, Tensor) or type(item).__name__ == "ndarray":
        is_plain = item.layout == torch.strided if isinstance(item, Tensor) else item.dtype.kind != "O"
        return item[(0,) * (item.ndim - 1)].reshape(-1)[:4].tolist() if is_plain and all(item.shape) else None
    return item if isinstance(item, (int, float, bytes)) or type(item).__module__ == "numpy" else None
