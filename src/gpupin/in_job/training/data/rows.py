"""Batches as rows: how many there are, and cutting some out."""

from typing import Any

from torch import Tensor

from gpupin.in_job.runtime.nested import leaves, map_leaves


def is_array(value: Any) -> bool:
    return (isinstance(value, Tensor) or type(value).__name__ == "ndarray") and value.ndim > 0


def is_column(value: Any) -> bool:
    """Whether it is an array, or a list with a plain value for each sample, as collating makes of strings."""
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        return not any(map(is_array, leaves(list(value)))) and (isinstance(value, list) or _all_text(value))
    return is_array(value)


def _all_text(values: tuple[Any, ...]) -> bool:
    return all(isinstance(value, (str, bytes)) for value in values)


def count_rows(batch: Any) -> int | None:
    """The length of the batch's first array or, if it has none, of its first list."""
    columns = [leaf for leaf in leaves(batch, is_column) if is_column(leaf)]
    return next((len(column) for column in sorted(columns, key=lambda c: not is_array(c))), None)


def cut(batch: Any, total: int, start: int, stop: int) -> Any:
    """Take these rows from every column that has `total` rows. Everything else stays whole."""
    return map_leaves(lambda v: v[start:stop] if is_column(v) and len(v) == total else v, batch, is_column)
