"""Read a log as blocks of UTF-8. The ending of its name tells whether it is text, gzip or a notebook."""

import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import webencodings

from gpupin.base.errors import bad_usage
from gpupin.base.text import say
from gpupin.base.units import MIB
from gpupin.command import ipynb

BLOCK = MIB


def blocks(stream: BinaryIO, name: str) -> Iterator[bytes]:
    if name.endswith((".bz2", ".xz", ".zst", ".zip")):
        raise bad_usage(f"{name} is compressed, but not with gzip", "decompress it into `gpupin explain`")
    if name.endswith(".ipynb"):
        return _notebook_outputs(stream, name)
    data = _unzipped(stream) if name.endswith(".gz") else iter(partial(stream.read, BLOCK), b"")
    return (text.encode() for text in webencodings.iter_decode(data, "utf-8")[0])


def _unzipped(stream: BinaryIO) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=stream) as file:
        try:
            while block := file.read1(BLOCK):  # `read` would lose the last data before a truncation
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile):
            say("warning: the gzip file is cut off or damaged, so only its start was read")


def _notebook_outputs(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """A cell's source is left out, because it may quote an error that never happened."""
    as_text = f"gpupin explain < {name}, which reads it as text"
    data = stream.read(ipynb.MAX_MIB * MIB + 1)
    if len(data) > ipynb.MAX_MIB * MIB:
        raise bad_usage(f"{name} is larger than {ipynb.MAX_MIB} MiB, the limit for a notebook", as_text)
    try:
        return (cell.output.encode(errors="replace") for cell in ipynb.cells(data))
    except ValueError as error:
        raise bad_usage(f"cannot read {name}: {error}", as_text) from None
