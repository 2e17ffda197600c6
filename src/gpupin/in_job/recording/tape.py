"""What a rank has loaded and drawn, kept so that one process can be given the same.

An entry's key names the line of the script that asked, and counts that line's calls. So a call that only some ranks
make does not shift the others.
"""

import hashlib
import io
import pickle
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MAX_BYTES = 4 << 30  # for each rank
_MAX_BYTES_OF_PART = 1 << 30  # such as one pass, so that an evaluation cannot take all the room
_BLOCK = 4096  # the least that a file takes


class Tape:
    def __init__(self, run: Path, rank: int) -> None:
        self._folder = run / f"tape{rank}"
        self._sizes: Counter[Hashable] = Counter()

    def has_room(self, part: Hashable, size: int = 0) -> bool:
        return self._sizes[part] + size < _MAX_BYTES_OF_PART and self._sizes.total() + size < _MAX_BYTES

    def write(self, key: Hashable, value: Any, part: Hashable) -> None:
        """What cannot be written is left out, and the reader then says that it could not follow."""
        if (data := pickled(value)) is None:
            return
        with suppress(OSError):  # the disk may be full
            self._folder.mkdir(exist_ok=True)
            (draft := self._folder / "draft").write_bytes(data)
            draft.replace(self._file(key))
        self._sizes[part] += max(len(data), _BLOCK)

    def read(self, key: Hashable) -> bytes | None:
        """The value's pickle, which is equal for equal values."""
        return self._file(key).read_bytes() if key in self else None

    def __contains__(self, key: Hashable) -> bool:
        return self._file(key).exists()

    def length(self, *series: Hashable) -> int:
        """How many entries there are whose key is this one with a number at its end."""
        number = 0
        while (*series, number) in self:
            number += 1
        return number

    def _file(self, key: Hashable) -> Path:
        return self._folder / hashlib.sha256(ascii(key).encode()).hexdigest()


def pickled(value: Any) -> bytes | None:
    data = io.BytesIO()
    try:
        _Pickler(data).dump(value)
    except Exception:  # a sample may be any object
        return None
    return data.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way would write all the memory that a view is part of, and that memory's address."""
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        flat = value.detach().cpu().reshape(-1).contiguous()
        data = bytearray(flat.numel() * flat.element_size())
        if data:
            torch.frombuffer(data, dtype=value.dtype).copy_(flat)
        return _tensor, (data, value.dtype, tuple(value.shape), value.device.type)


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return values.reshape(shape).to(device, copy=True)
