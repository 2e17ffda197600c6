"""Find the compiled packages that the job's Python can import, and that use torch or CUDA."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from gpupin.command.doctor import binaries
from gpupin.command.doctor.binaries import Binary

_PART_OF_TORCH = ("torch", "functorch", "caffe2", "triton", "nvidia", "cusparselt")
_NOT_INSTALLED = ("__pycache__", "build", "node_modules", "include")
_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_PIN = re.compile(r"torch *\(?== *(\d+\.\d+)[^;]*")
_BUILD_TAG = re.compile(r"\+.*?(?:torch|pt)(\d)\.?(\d+)")  # as in 2.1.2+pt24cu121 and 2.7.4+cu12torch2.4
_MAX_DEPTH = 8


class Package(NamedTuple):
    name: str
    version: str = ""  # empty for a file that no installer has recorded
    torch: str = ""  # the release that its metadata ties it to, such as 2.4
    source: str = ""  # the folder or repository that it was built from, if pip recorded one
    editable: bool = False


class Survey(NamedTuple):
    packages: dict[Package, list[Binary]]
    libraries: set[str]  # the file names of all shared libraries, some of which a package may load by itself
    whole: bool  # false if the time ran out


def survey(path: Sequence[str], timeout: float) -> Survey:
    """`path` is the job's sys.path. As for an import, the first package of a name hides the others."""
    deadline = time.monotonic() + timeout
    recorded = _recorded(path)
    projects = [package.source for package in recorded.values() if package.editable]
    packages: dict[Package, list[Binary]] = {}
    libraries: set[str] = set()
    seen: set[str] = set()
    for root in dict.fromkeys([*path, *projects, *(os.path.join(folder, "src") for folder in projects)]):
        tops = [(name, top) for name, top in _importable(root, root in projects) if name not in seen]
        seen.update(name for name, top in tops if _hides_others(top))
        for name, top in tops:
            for file in _files(top, _MAX_DEPTH):
                if time.monotonic() > deadline:
                    return Survey(packages, libraries, False)
                if _LIBRARY.fullmatch(file):
                    libraries.add(os.path.basename(file))
                    if name not in _PART_OF_TORCH and (binary := binaries.read(file)):
                        packages.setdefault(recorded.get(name, Package(name)), []).append(binary)
    return Survey(packages, libraries, True)


def _importable(root: str, is_project: bool) -> Iterator[tuple[str, str]]:
    """Yield the name and path of each package, and each compiled module, in a folder of sys.path."""
    # A working folder holds data sets too, so a folder there must have an __init__.py.
    installed = is_project or os.path.basename(root).endswith(("-packages", ".egg"))
    for entry in _entries(root):
        if _is_package_folder(entry):
            if installed or os.path.exists(os.path.join(entry.path, "__init__.py")):
                yield entry.name, entry.path
        elif entry.name.endswith(".so"):
            yield entry.name.partition(".")[0], entry.path


def _hides_others(top: str) -> bool:
    return top.endswith(".so") or os.path.exists(os.path.join(top, "__init__.py"))


def _files(path: str, depth: int) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for entry in _entries(path) if depth else ():
        if _is_package_folder(entry):
            yield entry.path  # so that the caller can look at the time
            yield from _files(entry.path, depth - 1)
        elif ".so" in entry.name and os.path.isfile(entry.path):
            yield entry.path


def _is_package_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.name.isidentifier() and entry.name not in _NOT_INSTALLED and entry.is_dir()
    except OSError:
        return False


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return []


def _recorded(path: Sequence[str]) -> dict[str, Package]:
    """Return the installed package behind each name that can be imported."""
    recorded: dict[str, Package] = {}
    for distribution in metadata.distributions(path=list(path)):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # its metadata is damaged
            package = _package(distribution)
            listing = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
            for name in {*re.findall(r"^\w+", listing, re.MULTILINE), package.name.replace("-", "_")}:
                recorded.setdefault(name, package)
    return recorded


def _package(distribution: metadata.Distribution) -> Package:
    fields = distribution.metadata
    name, version = fields["Name"], fields["Version"]
    pins = [pin[1] for pin in map(_PIN.fullmatch, fields.get_all("Requires-Dist") or ()) if pin]
    if tag := _BUILD_TAG.search(version):
        pins.append(f"{tag[1]}.{tag[2]}")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    source = ""
    if "dir_info" in origin:
        source = unquote(urlsplit(origin["url"]).path)
    elif "vcs_info" in origin:
        url = re.sub(r"(?<=//)(?!git@)[^/]*@", "", origin["url"])  # it can hold a token
        source = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    editable = bool(origin.get("dir_info", {}).get("editable"))
    return Package(name, version, pins[0] if pins else "", source, editable)
