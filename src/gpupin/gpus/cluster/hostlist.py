"""Slurm's compressed lists, such as `gpu[03-05,09],big1` and `2(x3),1`."""

import itertools
import re

_MAX_HOSTS = 1 << 17


def repeated(compressed: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    parts = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", compressed)
    return [number for text, times in parts for number in [int(text)] * int(times or 1)]


def first_host(hosts: str) -> str:
    """`gpu[03-05,09],big1` starts with gpu03."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def expand_hosts(hosts: str) -> list[str]:
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        pieces = re.split(r"[\[\]]", pattern)  # text and ranges take turns
        parts = [_numbers(piece) if n % 2 else [piece] for n, piece in enumerate(pieces)]
        names += map("".join, itertools.islice(itertools.product(*parts), _MAX_HOSTS))
    return names


def _numbers(ranges: str) -> list[str]:
    spans = [(first, last or first) for first, _, last in (span.partition("-") for span in ranges.split(","))]
    return [
        str(n).zfill(len(first))
        for first, last in spans
        for n in range(int(first), int(last) + 1)[:_MAX_HOSTS]
    ]
