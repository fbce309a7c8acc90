"""From a path as the user wrote it to a file system and a name in it."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from aiordd.core.urls import WEB, has_unescaped_password, links_of, without_secrets
from aiordd.fs.filesystems import Location
from aiordd.fs.local_files import LocalFileSystem

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any]

_LOCAL = LocalFileSystem()


class Address:
    """A path or URL with its storage options, of which later ones win. Making one does no I/O."""

    def __init__(self, path: PathLike, *option_layers: StorageOptions | None) -> None:
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(text, str):
            raise TypeError(f"a path must be a string or a Path, not {type(path).__name__}")
        if not text:
            raise ValueError('a path cannot be empty; "." is the current folder')
        if not all(layer is None or isinstance(layer, Mapping) for layer in option_layers):
            raise TypeError("storage_options must be a dict")
        text = text.removeprefix("file://")
        self.is_local = "://" not in text
        if self.is_local and re.match(r"[a-z][a-z0-9+]+:/", text):
            url = without_secrets(text.replace(":/", "://", 1))
            raise ValueError(
                f"{url} was given with one slash, which is what Path() does "
                'to a URL. Give a URL as a string; for a local folder of that name, start with "./".'
            )
        # Now, since the working directory may change, and a worker has its own.
        self._url = os.path.join(os.getcwd(), os.path.expanduser(text)) if self.is_local else text
        if self.is_local and ".." not in self._url.split("/"):  # After a symbolic link, `..` is not lexical.
            self._url = os.path.normpath(self._url)
        self._option_layers = [] if self.is_local else [dict(layer) for layer in option_layers if layer]
        self.in_process = text.startswith("memory://") or "::memory://" in text

    def __str__(self) -> str:
        return self._url if self.is_local else without_secrets(self._url)

    async def locate(self) -> Location:
        if self.is_local:
            return Location(_LOCAL, self._url)
        from aiordd.fs.remote.hdfs_files import WebHdfsFileSystem
        from aiordd.fs.remote.http_files import HttpFileSystem
        from aiordd.fs.remote.remote_files import RemoteFileSystem
        from aiordd.fs.remote.s3_files import S3FileSystem

        # A client would send the user's name as the host, and the rest of the password as the path.
        if any(map(has_unescaped_password, links_of(self._url))):
            raise ValueError(
                f"{self} was given with a password that holds '/', '?', '#' or a bracket. "
                "Percent-encode it, or pass it in storage_options."
            )
        kind: type[RemoteFileSystem] = RemoteFileSystem
        if self._url.startswith(WEB):
            kind = HttpFileSystem
        elif self._url.startswith(("s3://", "s3a://")):
            kind = S3FileSystem
        elif self._url.lower().startswith("webhdfs://"):
            kind = WebHdfsFileSystem
        system = kind(self._url, self._option_layers)
        return Location(system, await system.resolve())
