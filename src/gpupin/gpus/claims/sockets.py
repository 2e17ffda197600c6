"""A second copy of each claim, kept where no cleaner of /tmp can delete it: in the names of Unix sockets.

An abstract Unix socket has a name but no file, and disappears when its process dies. Linux lists all such names
in /proc/net/unix, for every user of the network namespace. A name holds only 107 bytes, so the claim's text is cut
into pieces, and one socket is bound for each piece. Nothing ever connects to these sockets.

What must hold: a claim counts only while all its pieces are listed and none of them is listening. Closing a socket
does not remove its name while a forked process still has it, so a claim is ended by calling `listen` instead.
The kernel's list is no snapshot, and very rarely skips a name while others come and go. A job reads it both before
and after it claims, and a rival has to show up in only one of those reads.
"""

import errno
import re
import socket
import time
import zlib
from collections.abc import Container
from contextlib import suppress

from gpupin.gpus.claims.claim import Claim, decode, encode

_TABLE = "/proc/net/unix"
_PIECE = 66  # bytes of the claim in each name
_MAX_PIECES = 64  # each takes a descriptor
_MAX_LABEL = 40  # characters of the run id and the program, which are only for display


class Sockets:
    """The sockets that go with one claims folder. Jobs that use different folders do not see each other's."""

    def __init__(self, folder: str) -> None:
        self._prefix = b"gpupin/%08x/" % zlib.crc32(folder.encode(errors="surrogateescape"))

    def publish(self, claim: Claim) -> list[socket.socket]:
        """Bind the claim's sockets. The list is empty where the system does not allow that."""
        text = b"%d:%s" % (claim.uid, _compact(claim))
        pieces = [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]
        if len(pieces) > _MAX_PIECES:
            return []
        bound = []
        try:
            for number, piece in enumerate(pieces):
                bound.append(self._bind(b"%s/%d/%d/%s" % (claim.id.encode(), number, len(pieces), piece)))
        except OSError:
            withdraw(bound)
            return []
        return bound

    def read(self, known: Container[str] = ()) -> list[Claim]:
        """The live claims, except for those whose ids are `known` already."""
        try:
            with open(_TABLE, "rb") as file:
                table = file.read()
        except OSError:
            return []
        # The columns are the flags (none, so not listening), the type, the state, the inode and the name.
        row = rb" 00000000 0001 01 +\d+ @%s([0-9a-f]{16})/(\d\d?)/(\d\d?)/(\S+)" % self._prefix
        found: dict[tuple[bytes, bytes], dict[int, bytes]] = {}
        for id, number, total, piece in re.findall(row, table):
            if id.decode() not in known:
                found.setdefault((id, total), {})[int(number)] = piece
        claims = [
            _join(id.decode(), pieces) for (id, total), pieces in found.items() if len(pieces) == int(total)
        ]
        return [claim for claim in claims if claim]

    def lock(self, patience: float) -> socket.socket | None:
        """Take a lock that lasts until the socket is closed. Give up after `patience` seconds."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            try:
                return self._bind(b"turn")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break
            time.sleep(0.005)
        return None

    def _bind(self, name: bytes) -> socket.socket:
        bound = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            bound.bind(b"\0" + self._prefix + name)
        except OSError:
            bound.close()
            raise
        return bound


def withdraw(sockets: list[socket.socket]) -> None:
    """End a claim's sockets, for this process and for all its forks."""
    while sockets:
        with sockets.pop() as one, suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)  # so that it accepts no connection
            one.listen(0)


def _compact(claim: Claim) -> bytes:
    """The claim's text without white space, since programs that read /proc/net/unix split its lines at spaces."""
    run_id, program = (label and label[:_MAX_LABEL] for label in (claim.run_id, claim.program))
    return encode(claim._replace(run_id=run_id, program=program)).replace(b" ", rb"\u0020")


def _join(id: str, pieces: dict[int, bytes]) -> Claim | None:
    uid, _, text = b"".join(piece for _, piece in sorted(pieces.items())).partition(b":")
    if not uid.isdigit() or len(uid) > 10:
        return None
    return decode(text, id, int(uid), touched=time.time())
