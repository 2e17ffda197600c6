"""Give a process, and all that it starts, a private copy of every file system.

It gets a mount namespace and a new root, in which each mount is covered by an overlay: it reads the real files, and
what it writes or removes is recorded in a scratch folder. This needs no privileges from Linux 5.11 on, where users may
make namespaces.

What must hold: the new root starts empty, and gains only overlays, copies and read-only mounts. So whatever fails to be
mirrored is missing or read-only, and never writable. The exceptions are the kernel's own folders and the `shared` ones.
"""

import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gpupin.command.verify.kernel import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # flags of unshare()
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x20, 0x1000, 0x4000, 0x40000  # flags of mount()
_KERNELS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SHARED_MEMORY = Path("/dev/shm")
_MAX_COPIED = 1 << 30  # bytes, of the files that no overlay can cover
_MAX_FOLDERS = 2000  # below the working folder, that are searched for other owners


def enter(scratch: Path, shared: Sequence[Path], places: Sequence[Path]) -> None:
    """Call this between fork and exec. It raises OSError where the machine does not allow it.

    Writes to the `shared` folders are real. `places` are the paths near which the script is likely to write.
    """
    folder = Path.cwd()
    owned_by_others = list(_owned_by_others(folder))  # in the namespace, other owners cannot be told apart
    _unshare()
    mirror = _Mirror(scratch, [folder, *places], owned_by_others)
    mirror.add(Path("/"))
    for path in (*_KERNELS, *shared):
        if path.is_dir():
            mirror.inside(path).mkdir(parents=True, exist_ok=True)
            call("mount", str(path), str(mirror.inside(path)), None, _BIND | _RECURSIVE, None)
        if path == _SHARED_MEMORY.parent and _SHARED_MEMORY.is_dir():
            # glibc and NCCL need a real tmpfs here, so it cannot be an overlay.
            memory = _SHARED_MEMORY.resolve()
            call("mount", "tmpfs", str(mirror.inside(memory)), "tmpfs", 0, None)
            mirror.add_entries(memory)
    os.chroot(mirror.inside(Path("/")))
    os.chdir(folder)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def _owned_by_others(top: Path) -> Iterator[Path]:
    """The writable folders below this one that have another owner or group, the nearest first."""
    folders = [top]
    for folder in itertools.islice(folders, _MAX_FOLDERS):
        with suppress(OSError), os.scandir(folder) as entries:
            status = folder.stat()
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()) and os.access(folder, os.W_OK):
                yield folder
            some = itertools.islice(entries, 200)  # a dataset's folder may have millions
            folders += [Path(entry) for entry in some if entry.is_dir(follow_symlinks=False)]


def _mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4]) for line in lines)
    return {Path(os.fsdecode(point)) for point in points}


class _Mirror:
    """The new root, while it is built."""

    def __init__(self, scratch: Path, places: Sequence[Path], owned_by_others: Sequence[Path]) -> None:
        self._mounts = _mount_points()
        self._scratch, self._layers = scratch, itertools.count()
        self._near = {folder for place in places for folder in (place, *place.parents)}
        # Without privileges, an overlay cannot copy a folder of another owner, as it must before a write below it. So
        # it is given its own copies of those that matter.
        self._prepared = sorted(self._near.union(owned_by_others))
        self._room_for_copies = _MAX_COPIED
        try:
            self._options = self._working_options()
        except OSError:  # NFS and another overlay cannot hold an overlay's changes
            call("mount", "tmpfs", str(scratch), "tmpfs", 0, "mode=700")
            self._options = self._working_options()
        (root := self.inside(Path("/"))).mkdir()
        call("mount", str(root), str(root), None, _BIND, None)

    def inside(self, path: Path) -> Path:
        return self._scratch / "root" / path.relative_to("/")

    def _working_options(self) -> str:
        """Only root may ask for the first, with which folders can be renamed."""
        (trial := self._scratch / "trial").mkdir()
        try:
            self._overlay(trial, trial, "redirect_dir=on")
        except OSError:
            self._overlay(trial, trial, "userxattr")
            return "userxattr"
        return "redirect_dir=on"

    def add(self, path: Path) -> None:
        """Mirror a folder or file, and all mounts below it. Its place in the new root exists already."""
        if path in _KERNELS:
            return
        if not os.path.isdir(path):
            self._bind_read_only(path)
            return
        below = {mount for mount in self._mounts if path in mount.parents}
        try:
            self._overlay(path, self.inside(path), self._options)
        except OSError:
            # Without privileges, a folder that has mounts below it can be neither overlaid nor bound.
            if below:
                self.add_entries(path)
            else:
                self._bind_read_only(path)
            return
        for mount in below:
            if below.isdisjoint(mount.parents):
                self.add(mount)

    def add_entries(self, folder: Path) -> None:
        """Mirror a folder entry by entry. If it may not be listed, the entries that are known must do."""
        entries = {path for known in self._mounts | self._near for path in (known, *known.parents)}
        entries = {path for path in entries if path.parent == folder and path != folder}
        with suppress(OSError):
            entries.update(folder.iterdir())
        for path in sorted(entries):
            try:
                needs_mount = self._make_entry(path)
            except OSError:  # it has gone, or is out of this user's reach
                continue
            if needs_mount:
                self.add(path)

    def _make_entry(self, path: Path) -> bool:
        """Return whether it is only a place for a mount. Sockets and pipes are left out."""
        status, target = path.lstat(), self.inside(path)
        if stat.S_ISLNK(status.st_mode):
            target.symlink_to(os.readlink(path))
        elif stat.S_ISDIR(status.st_mode):
            target.mkdir()
            return True
        elif stat.S_ISREG(status.st_mode):
            may_change = path.parent in self._near and os.access(path, os.R_OK | os.W_OK)
            if not may_change or status.st_size > self._room_for_copies:
                target.touch()
                return True
            self._room_for_copies -= status.st_size
            shutil.copy2(path, target)
        return False

    def _overlay(self, lower: Path, target: Path, options: str) -> None:
        layer = self._scratch / str(next(self._layers))
        upper, work = layer / "upper", layer / "work"
        upper.mkdir(parents=True)
        work.mkdir()
        for folder in self._prepared:
            if lower in folder.parents and os.path.isdir(folder):
                (upper / folder.relative_to(lower)).mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            # Descriptors stand for the paths, in which a comma or a colon would have a meaning.
            for name, folder in (("lowerdir", lower), ("upperdir", upper), ("workdir", work)):
                files.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                options += f",{name}=/proc/self/fd/{descriptor}"
            call("mount", "overlay", str(target), "overlay", 0, options)

    def _bind_read_only(self, path: Path) -> None:
        target = str(self.inside(path))
        try:
            # A namespace may not clear these flags. statvfs and mount give them the same numbers.
            locked = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            call("mount", str(path), target, None, _BIND, None)
        except OSError:
            return
        call("mount", None, target, None, _REMOUNT | _BIND | os.ST_RDONLY | locked, None)
