"""Private scratch folders. A lock marks one as live, so those of dead contexts can be swept."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile

from aiordd.storage.blocks import writing_scratch

_PREFIX = "aiordd-scratch-"


class Scratch:
    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        self.parent = os.path.abspath(parent or tempfile.gettempdir())
        with writing_scratch(self.parent):
            os.makedirs(self.parent, exist_ok=True)
            # It takes the name that sweepers look for only once it is locked.
            unlocked = tempfile.mkdtemp(prefix=".", dir=self.parent)
            self._lock = os.open(unlocked, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.folder = os.path.join(self.parent, _PREFIX + os.urandom(6).hex())
            os.rename(unlocked, self.folder)

    def sweep_dead(self) -> None:
        for folder in glob.glob(os.path.join(glob.escape(self.parent), _PREFIX + "[0-9a-f]" * 12)):
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(descriptor).st_uid == os.getuid():
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder)
                finally:
                    os.close(descriptor)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)
