"""Refuses a network file system. WAL mode needs shared memory and sound locks, and corrupts the file without them."""

import os
import re
from pathlib import Path

from consumer.errors import Misconfigured

MOUNTS = Path("/proc/self/mountinfo")
NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "ceph", "ceph-fuse", "glusterfs", "lustre", "gpfs", "beegfs", "afs"),
    *("9p", "gfs2", "ocfs2", "orangefs", "pvfs2", "wekafs", "panfs", "coda", "ncpfs", "davfs", "vboxsf", "sshfs"),
    *("s3fs", "gcsfuse", "blobfuse", "blobfuse2", "mountpoint-s3", "goofys", "geesefs", "rclone", "juicefs"),
    *("mfs", "moosefs", "seaweedfs", "quobyte"),
}


def require_local(path: Path) -> None:
    if (kind := file_system_of(path)).removeprefix("fuse.").lower() in NETWORK:
        raise Misconfigured(
            f"{path} is on a network file system ({kind}), where SQLite can corrupt it. Point destination.url at a "
            "local disk or a block volume (in Kubernetes, a block storage class), or at PostgreSQL."
        )


def file_system_of(path: Path) -> str:
    """The file need not exist. It is empty where the system does not say."""
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).split("\n")
    except OSError:
        return ""
    real, depth, found = Path(os.path.realpath(path)), 0, ""
    for fields in (line.split(" ") for line in lines if " - " in line):
        point = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4]))
        if real.is_relative_to(point) and len(point.parts) >= depth:  # of two at one place, the later is on top
            kind = fields[fields.index("-", 6) + 1]
            depth, found = len(point.parts), fields[-2] if kind == "fuse" else kind  # plain FUSE names itself there
    return found
