"""Read a user's TOML file."""

import sys
from typing import Any

from gpupin.base.errors import bad_usage


def read_toml(path: str, max_bytes: int) -> dict[str, Any]:
    """Any failure is a usage error that names the file."""
    try:
        return parse_toml(read_text(path, max_bytes))
    except ValueError as error:
        raise bad_usage(f"{path} is not TOML: {error}") from None


def read_text(path: str, max_bytes: int, errors: str = "strict") -> str:
    """The text of a file in UTF-8, or in UTF-16 with a BOM."""
    import webencodings  # imported late, because most launches read no TOML and must start fast

    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise bad_usage(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise bad_usage(f"{path} is larger than {max_bytes // 1024} KiB")
    return str(webencodings.decode(data, "utf-8", errors)[0])


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError for any text that is not TOML."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise ValueError(error) from None
