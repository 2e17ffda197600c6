"""Will this environment's compiled packages load, and have they kernels for its cards?

A package can hold libraries that it never uses here, such as one for each CUDA version. So a library that does not
load is a finding only if the loader's error is about torch, or if none of the package's CUDA libraries loads.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpupin.base.text import listed
from gpupin.base.versions import dotted, parse_release
from gpupin.command.doctor import binaries, packages
from gpupin.command.doctor.binaries import Binary
from gpupin.command.doctor.child import Probe
from gpupin.command.doctor.packages import Package
from gpupin.command.doctor.report import Report
from gpupin.gpus.devices.model import Gpu

_MISSING = re.compile(r"([^\s/]+): cannot open shared object file")
_UNDEFINED = re.compile(r"undefined symbol: (\w+)")
_PYTHON_TAG = re.compile(r"\.cpython-(\d)(\d+)[^/]*$")
_WHEELS = "https://download.pytorch.org/whl"


class _Fault(NamedTuple):
    summary: str
    evidence: str
    cause: str = "extension-mismatch"


def check_extensions(report: Report, torch: Mapping[str, Any], gpus: Sequence[Gpu], probe: Probe) -> bool:
    """Return whether some package must be built again."""
    found = packages.survey(torch["path"], probe.timeout)
    if not found.whole:
        report.note("extension", "the search ran out of time, so some may be missing; try a longer --timeout")
    usable = {package: _for_this_python(own, torch) or own for package, own in found.packages.items()}
    paths = [binary.path for own in usable.values() for binary in own]
    errors = (probe.load(paths) if paths else None) or {}
    rebuild = False
    for package, own in usable.items():
        label = f"{package.name} {package.version}".strip()
        report.note("extension", f"{label}: {_described(own, errors)}")
        fault = (
            _other_python(own, torch)
            or _other_torch(package, own, torch, errors)
            or _other_cuda(own, torch, errors, found.libraries)
            or _other_card(own, gpus)
        )
        if fault:
            fix = _mend(package, own, torch, gpus, fault.cause)
            report.find(fault.cause, f"{label} {fault.summary}", fault.evidence, fix=fix)
            rebuild |= not _matching_release(package, torch) and any(
                binary.cuda or binary.architectures for binary in own
            )
    return rebuild


def _described(own: list[Binary], errors: Mapping[str, str]) -> str:
    uses = ["torch"] if any(binary.uses_torch for binary in own) else []
    uses += (f"CUDA {major}" for major in sorted({binary.cuda for binary in own if binary.cuda}))
    loaded = sum(errors.get(binary.path) == "" for binary in own)
    if not errors:
        state = "not tried"
    else:
        state = "loads" if loaded == len(own) else f"{loaded} of {len(own)} libraries load"
    return "; ".join(filter(None, (f"uses {listed(uses or ['CUDA'])}", _architectures(own), state)))


def _architectures(own: list[Binary]) -> str:
    names = {name for binary in own for name in binary.architectures}
    return " ".join(sorted(names, key=lambda name: (name.startswith("compute"), len(name), name)))


def _for_this_python(own: list[Binary], torch: Mapping[str, Any]) -> list[Binary]:
    tags = ((binary, _PYTHON_TAG.search(binary.path)) for binary in own)
    python = parse_release(torch["python"])
    return [binary for binary, tag in tags if not tag or (int(tag[1]), int(tag[2])) == python]


def _other_python(own: list[Binary], torch: Mapping[str, Any]) -> _Fault | None:
    if _for_this_python(own, torch):
        return None
    return _Fault(f"was built for another Python than {torch['python']}", own[0].path)


def _other_torch(
    package: Package, own: list[Binary], torch: Mapping[str, Any], errors: Mapping[str, str]
) -> _Fault | None:
    which = "another torch"
    if pinned := package.torch and parse_release(package.torch) != parse_release(torch["version"]):
        which = f"torch {package.torch}"
    summary = f"was built for {which}, and this is {torch['version']}"
    for binary in own:
        error = errors.get(binary.path, "")
        symbol, library = _UNDEFINED.search(error), _MISSING.search(error)
        if symbol and binaries.TORCH_SYMBOL.match(symbol[1]):
            return _Fault(summary, _with_file(binary, symbol[0]))
        if library and binaries.TORCH_LIBRARY.match(library[1]):
            if pinned or torch["cuda"] or "cuda" not in library[1]:
                return _Fault(summary, _with_file(binary, library[0]))
            if all(errors.get(other.path) for other in own):
                return _Fault("was built for CUDA, and this torch was not", _with_file(binary, library[0]))
    if pinned and any(binary.uses_torch for binary in own):
        return _Fault(summary, "its metadata says so; a library that loads can still compute wrong results")
    return None


def _other_cuda(
    own: list[Binary], torch: Mapping[str, Any], errors: Mapping[str, str], at_hand: set[str]
) -> _Fault | None:
    majors = {binary.cuda for binary in own if binary.uses_torch and binary.cuda}
    if torch["cuda"] and majors and parse_release(torch["cuda"])[0] not in majors:
        summary = f"was built for CUDA {listed(sorted(majors))}, and torch for CUDA {torch['cuda']}"
        return _Fault(summary, next(binary.path for binary in own if binary.cuda in majors))
    # A torch without CUDA has a finding of its own, which explains that CUDA's libraries are missing.
    on_gpu = [binary for binary in own if binary.cuda or binary.architectures] or own
    missing = [_MISSING.search(errors.get(binary.path, "")) for binary in on_gpu]
    lacking = [name[1] for name in missing if name and binaries.CUDA_LIBRARY.match(name[1])]
    if torch["cuda"] and len(lacking) == len(on_gpu) and at_hand.isdisjoint(lacking):
        return _Fault(f"needs {lacking[0]}, which this environment lacks", on_gpu[0].path)
    return None


def _other_card(own: list[Binary], gpus: Sequence[Gpu]) -> _Fault | None:
    built = _architectures(own)
    for gpu in gpus if built else ():
        if gpu.capability and not binaries.any_runs_on(built.split(), gpu.capability):
            summary = f"has no kernels for {gpu}, which is sm_{gpu.capability[0]}{gpu.capability[1]}"
            return _Fault(summary, f"built for {built}", "unsupported-architecture")
    return None


def _with_file(binary: Binary, error: str) -> str:
    return f"{os.path.basename(binary.path)}: {error}"


def _mend(
    package: Package, own: list[Binary], torch: Mapping[str, Any], gpus: Sequence[Gpu], cause: str
) -> str:
    """Return the command that mends the package. --no-deps keeps pip from replacing torch."""
    pip = [torch["executable"], "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    if cause == "extension-mismatch" and (release := _matching_release(package, torch)):
        build = "cu" + torch["cuda"].replace(".", "") if torch["cuda"] else "cpu"
        return shlex.join([*pip, f"{package.name}=={release}.*", "--index-url", f"{_WHEELS}/{build}"])
    if not any(binary.uses_torch for binary in own) and not package.source:
        return f"install a build of {package.name} for CUDA {torch['cuda']} and for these cards"
    pip += "--no-cache-dir", "--no-build-isolation"
    cards = ";".join(dotted(card) for card in sorted({gpu.capability for gpu in gpus if gpu.capability}))
    variable = f"TORCH_CUDA_ARCH_LIST={shlex.quote(cards)} " if cards and _architectures(own) else ""
    if package.source.startswith("/"):
        command = variable + shlex.join([*pip, *(["-e"] if package.editable else []), package.source])
        return f"delete {shlex.quote(os.path.join(package.source, 'build'))}, and then: {command}"
    if package.source:
        return variable + shlex.join([*pip, package.source])
    if package.version:
        wanted = f"{package.name}=={package.version.partition('+')[0]}"
        command = variable + shlex.join([*pip, "--no-binary", package.name, wanted])
        return f"{command}  # if it did not come from PyPI, name its source folder instead"
    return f"in its source folder, delete `build`, and then: {variable}{shlex.join([*pip, '.'])}"


def _matching_release(package: Package, torch: Mapping[str, Any]) -> str | None:
    """Return the release of torchvision or torchaudio that goes with this torch."""
    major, minor = parse_release(torch["version"])
    if package.name == "torchvision":
        return f"0.{minor + (15 if major == 2 else 1)}"
    if package.name == "torchaudio":
        return f"2.{min(minor, 11)}" if major == 2 else f"0.{minor}"  # 2.11 is its last release
    return None
