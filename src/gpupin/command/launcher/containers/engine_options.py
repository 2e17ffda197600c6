"""Read the command line of `docker run` or `podman run`, as far as the image."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpupin.command.launcher.words import ENGINES, position_of

# The options that take no value, from the two programs' manuals. Each of the others takes one.
_GLOBAL_SWITCHES = re.compile(r"-[Dr]|--(debug|tls|tlsverify|noout|remote|syslog|transient-store)")
_SWITCHES = re.compile(
    r"--(detach|disable-content-trust|env-host|help|http-proxy|init|interactive|no-healthcheck|no-hostname|no-hosts"
    r"|oom-kill-disable|passwd|privileged|publish-all|quiet|read-only|read-only-tmpfs|replace|rm|rmi|rootfs"
    r"|sig-proxy|tls-verify|tty|unsetenv-all|use-api-socket)"
)
_SHORT = re.compile(r"-([diPqt]*)(?:(.)=?(.*))?", re.DOTALL)
_LONG_NAMES = {"d": "--detach", "e": "--env", "v": "--volume"}


class Option(NamedTuple):
    name: str  # the long one, if gpupin cares about the option
    value: str | None
    words: tuple[str, ...]  # as it was given


class Run(NamedTuple):
    engine: tuple[str, ...]  # the words before `run`, without `container`
    head: tuple[str, ...]  # the words up to and with `run`
    options: list[Option]
    rest: tuple[str, ...]  # the image, and the container's own command

    @property
    def program(self) -> str:
        return self.engine[position_of(ENGINES, self.engine) or 0]

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    def values(self, name: str) -> list[str]:
        return [option.value or "" for option in self.options if option.name == name]

    def has(self, switch: str) -> bool:
        return any(value.lower() not in ("false", "f", "0") for value in self.values(switch))

    def words(self) -> tuple[str, ...]:
        return (*self.head, *(word for option in self.options for word in option.words), *self.rest)


def parse_run(words: Sequence[str]) -> Run | None:
    """Return None for any other command."""
    if (at := position_of(ENGINES, words)) is None:
        return None
    at += 1
    while at < len(words) and words[at].startswith("-"):
        is_whole = _GLOBAL_SWITCHES.fullmatch(words[at]) or re.fullmatch(r"--.*=.*|-[^-].+", words[at])
        at += 1 if is_whole else 2
    engine = tuple(words[:at])
    at += tuple(words[at : at + 1]) == ("container",)
    if tuple(words[at : at + 1]) != ("run",):
        return None
    head, rest, options = tuple(words[: at + 1]), list(words[at + 1 :]), []
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        options += _take_option(rest)
    return Run(engine, head, options, tuple(rest))


def _take_option(rest: list[str]) -> list[Option]:
    """Remove an option from the front. A cluster such as `-ite A=1` gives several."""
    word = rest.pop(0)
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        # A switch that is newer than the list must not swallow the next option.
        if equals or _SWITCHES.fullmatch(name) or not rest or rest[0].startswith("--"):
            return [Option(name, value if equals else None, (word,))]
        return [Option(name, rest[0], (word, rest.pop(0)))]
    short = _SHORT.fullmatch(word)
    assert short
    switches, letter, value = short.groups()
    if letter == "=":  # as in -d=false
        return [Option(_LONG_NAMES.get(switches[-1:], word), value, (word,))]
    options = (
        [Option("--detach" if "d" in switches else switches, None, (f"-{switches}",))] if switches else []
    )
    if letter:
        value = value or (rest.pop(0) if rest else "")
        options.append(Option(_LONG_NAMES.get(letter, f"-{letter}"), value, (f"-{letter}", value)))
    return options
