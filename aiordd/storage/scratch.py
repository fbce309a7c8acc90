"""Private scratch folders. A lock marks one as live, so those of dead contexts can be swept.

On a network's file system only the machine that took such a lock can see it, so a folder's name says
which machine made it.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
import zlib

from aiordd.storage.blocks import writing_scratch

_PREFIX = "aiordd-scratch-"
_LOCAL_DISKS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "xfs", "zfs"}


def _machine() -> str:
    """Differs between hosts, even of one name, and after a restart."""
    identity = os.uname().nodename
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        identity += boot.read()
    return f"{zlib.crc32(os.fsencode(identity)):08x}"


def _is_on_local_disk(folder: str) -> bool:
    import psutil

    path = os.path.realpath(folder) + "/"
    kinds = {mount.mountpoint.rstrip("/") + "/": mount.fstype for mount in psutil.disk_partitions(all=True)}
    return kinds.get(max(filter(path.startswith, kinds), key=len, default="")) in _LOCAL_DISKS


class Scratch:
    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        try:
            self.parent = os.path.abspath(parent or tempfile.gettempdir())
        except FileNotFoundError as error:
            raise OSError(
                f"{error.strerror}. Mount a writable folder, and name it in scratch_dir= or TMPDIR."
            ) from None
        self._suffix = f"-{_machine()}"
        with writing_scratch(self.parent):
            os.makedirs(self.parent, exist_ok=True)
            # It takes the name that sweepers look for only once it is locked.
            unlocked = tempfile.mkdtemp(prefix=".", dir=self.parent)
            self._lock = os.open(unlocked, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.folder = os.path.join(self.parent, _PREFIX + os.urandom(6).hex() + self._suffix)
            os.rename(unlocked, self.folder)

    def sweep_dead(self) -> None:
        pattern = os.path.join(glob.escape(self.parent), _PREFIX + "[0-9a-f]" * 12)
        for folder in glob.glob(pattern) + glob.glob(pattern + "-" + "[0-9a-f]" * 8):
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(descriptor).st_uid == os.getuid():
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        if folder.endswith(self._suffix) or _is_on_local_disk(folder):
                            shutil.rmtree(folder)
                finally:
                    os.close(descriptor)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)
