"""Sizes and durations, as people type and read them."""

import re

from gpupin.base.errors import bad_usage

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?|\.\d{1,15})"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = _NUMBER + r"\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"


def parse_size(text: str, *, allow_zero: bool = False) -> int:
    """Return the bytes in a size such as `10GiB`. G, GB and GiB all mean 2**30, as GPU vendors use them."""
    if allow_zero and text == "0":
        return 0
    match = re.fullmatch(_NUMBER + r"\s*([kmgt])(?:i?b|i)?", text.strip().lower())
    if not match:
        if re.fullmatch(_NUMBER, text.strip()):
            raise bad_usage(f"the size {text} has no unit", f"{text}GiB or {text}MiB")
        raise bad_usage(f"{text[:80]!r} is not a size", "a number and a unit, such as 10GiB or 512MiB")
    size = int(float(match[1]) * (1 << 10 * (1 + "kmgt".index(match[2]))))
    if size == 0 and not allow_zero:
        raise bad_usage(f"the size {text} must be more than zero")
    return size


def format_size(size: int | None) -> str:
    if size is None:
        return "unknown"
    if size >= GIB:
        return f"{size / GIB:.1f} GiB"
    return f"{size / MIB:.0f} MiB" if size >= MIB or size == 0 else f"{size / 1024:.1f} KiB"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `1h30m` or `2:00:00`."""
    plain = text.strip().lower()
    if plain[:-1].isdecimal() and len(plain) < 10 and plain[-1] in _SECONDS:  # this needs no slow pattern
        return int(plain[:-1]) * _SECONDS[plain[-1]]
    if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d):([0-5]\d)", plain):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", plain):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_DURATION_PART, plain))
    if plain == "0":
        return 0
    # A bare number is ambiguous: `timeout` reads it as seconds, and Slurm as minutes.
    if re.fullmatch(_NUMBER, plain):
        raise bad_usage(f"the duration {text} has no unit", f"{text}s, {text}m or {text}h")
    raise bad_usage(f"{text[:80]!r} is not a duration", "90s, 15m, 1h30m or 2:00:00")


def format_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= _SECONDS[unit]:
            return f"{round(seconds / _SECONDS[unit], 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def format_age(seconds: float) -> str:
    """Whole units, at most two: `42s`, `5m03s`, `2h10m` or `3d04h`."""
    whole = max(0, int(seconds))
    for large, small in ("d", "h"), ("h", "m"), ("m", "s"):
        if whole >= _SECONDS[large]:
            return f"{whole // _SECONDS[large]}{large}{whole % _SECONDS[large] // _SECONDS[small]:02}{small}"
    return f"{whole}s"
