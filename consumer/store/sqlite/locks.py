"""Lets our processes share a SQLite mirror, and checks that its file system can be trusted with locks.

Each lock is one byte of the `-lock` file beside the mirror, and dies with its process. A POSIX lock belongs to the
whole process, and closing any descriptor of the file releases them all. So the handles in one process share a
descriptor, and the set of locks that any of them has taken.
"""

import contextlib
import fcntl
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from io import FileIO
from pathlib import Path

import msgspec

from consumer.errors import Misconfigured
from consumer.store.database import Database, Lock
from consumer.store.streams import Report

WRITING = Lock(0, 2**30)
"""Held across each write and checkpoint. Before SQLite 3.51.3, one of each at the same instant can corrupt the file."""
ERASING = Lock(0, 2**30 + 1)
"""Held during an erasure, to tell other writers that their long wait has a good reason."""
POLL_SECONDS = 0.001  # short enough to find the gap between two transactions of a backlog
LATE_REPORT_MILLIS = 5000  # how long a late report counts
MOUNTS = Path("/proc/self/mountinfo")
NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "ceph", "ceph-fuse", "glusterfs", "lustre", "gpfs", "beegfs", "afs"),
    *("9p", "gfs2", "ocfs2", "orangefs", "pvfs2", "wekafs", "panfs", "coda", "ncpfs", "davfs", "vboxsf", "sshfs"),
    *("s3fs", "gcsfuse", "blobfuse", "blobfuse2", "mountpoint-s3", "goofys", "geesefs", "rclone", "juicefs"),
    *("mfs", "moosefs", "seaweedfs", "quobyte"),
}

mutex = threading.Lock()
lock_files: dict[tuple[int, int], tuple[FileIO, set[Lock]]] = {}  # by the mirror's device and inode


class Locks:
    """Holds the locks of one handle on a mirror. The lock file is open only while some handle holds a lock."""

    def __init__(self, mirror: Path, status: os.stat_result) -> None:
        self._mirror, self._key = mirror, (status.st_dev, status.st_ino)
        self.held: set[Lock] = set()

    def try_lock(self, lock: Lock) -> bool:
        """Returns True if this handle has the lock now, or had it already."""
        with self._shared() as (file, taken), contextlib.suppress(BlockingIOError, PermissionError):
            if lock not in taken:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset_of(lock))
                taken.add(lock)
                self.held.add(lock)
        return lock in self.held

    def wait(self, lock: Lock, seconds: float) -> bool:
        """Keeps trying the lock for this long, and returns whether this handle has it."""
        deadline = time.monotonic() + seconds
        while not self.try_lock(lock) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return lock in self.held

    def unlock(self, *locks: Lock) -> None:
        for lock in self.held.intersection(locks):
            with self._shared() as (file, taken):
                fcntl.lockf(file, fcntl.LOCK_UN, 1, offset_of(lock))
                taken.discard(lock)
                self.held.discard(lock)

    @contextlib.contextmanager
    def _shared(self) -> Iterator[tuple[FileIO, set[Lock]]]:
        """Lends the process's descriptor of the lock file, with the set of locks that the process has taken."""
        with mutex:
            if self._key not in lock_files:
                try:
                    lock_files[self._key] = open_beside(self._mirror, "-lock"), set()
                except OSError as error:
                    raise unusable(self._mirror, f"its lock file: {error.strerror}") from None
            try:
                yield lock_files[self._key]
            finally:
                if not lock_files[self._key][1]:
                    lock_files.pop(self._key)[0].close()


class LateReports:
    """Carries workers' reports in the `-late` file, while SQLite's one write lock keeps their heartbeats out.

    It does nothing on PostgreSQL, where a stuck write holds up no heartbeat and the label names no file.
    """

    def __init__(self, database: Database) -> None:
        self._mirror, self._path = database.label, Path(f"{os.path.realpath(database.label)}-late")

    def read(self, now_millis: int) -> dict[str, Report]:
        """Returns the recent reports, by the owner of each stream."""
        return {owner: report for owner, (_, report) in self._recent(now_millis).items()}

    def save(self, reports: Mapping[str, Report], now_millis: int) -> None:
        """Stores these reports beside those of other workers. Whoever may read the mirror may read the file."""
        entries = self._recent(now_millis) | {owner: (now_millis, report) for owner, report in reports.items()}
        with contextlib.suppress(OSError):  # The status page and the log still report the trouble.
            mirror = os.stat(self._mirror)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, prefix=self._path.name, buffering=0) as draft:
                draft.write(msgspec.json.encode(entries))
                os.fchmod(draft.fileno(), mirror.st_mode & 0o666)
                with contextlib.suppress(PermissionError):
                    os.fchown(draft.fileno(), -1, mirror.st_gid)
                os.replace(draft.name, self._path)

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _recent(self, now_millis: int) -> dict[str, tuple[int, Report]]:
        try:
            entries = msgspec.json.decode(self._path.read_bytes(), type=dict[str, tuple[int, Report]])
        except (OSError, msgspec.DecodeError):
            return {}
        return {owner: entry for owner, entry in entries.items() if abs(now_millis - entry[0]) < LATE_REPORT_MILLIS}


def offset_of(lock: Lock) -> int:
    return (lock.number % 2**31) << 31 | lock.lease


def open_beside(mirror: Path, suffix: str) -> FileIO:
    """Opens a private file beside the mirror for appending, and creates it if need be.

    Root gives it to the mirror's owner, or the service could not open it afterwards.
    """
    owner, flags = mirror.stat(), os.O_CREAT | os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
    file = FileIO(os.open(f"{mirror}{suffix}", flags, 0o600), "a")
    if os.geteuid() == 0 and owner.st_uid != 0:
        os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
    return file


def unusable(mirror: object, cause: object) -> Misconfigured:
    return Misconfigured(f"Cannot use {mirror}: {cause}. Check its folder, its owner and its permissions.")


def require_local(path: Path) -> None:
    """Refuses a network file system. WAL mode needs shared memory and sound locks, or it corrupts the file."""
    if (kind := file_system_of(path)).removeprefix("fuse.").lower() in NETWORK:
        raise Misconfigured(
            f"{path} is on a network file system ({kind}), where SQLite can corrupt it. Point destination.url at a "
            "local disk or a block volume (in Kubernetes, a block storage class), or at PostgreSQL."
        )


def file_system_of(path: Path) -> str:
    """Returns the kind of file system that holds the path, which need not exist. It is empty if that is unknown."""
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).split("\n")
    except OSError:
        return ""
    real, depth, found = Path(os.path.realpath(path)), 0, ""
    for fields in (line.split(" ") for line in lines if " - " in line):
        point = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4]))
        if real.is_relative_to(point) and len(point.parts) >= depth:  # A later mount hides an earlier one.
            kind = fields[fields.index("-", 6) + 1]
            # A plain FUSE mount gives its name in the field for the source.
            depth, found = len(point.parts), fields[-2] if kind == "fuse" else kind
    return found
