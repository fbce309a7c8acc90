"""A memo's SQLite file. Every method blocks, and all are called from one thread.

Each exchange is one statement each way, with one value coming back. `sqlite3` gives up the GIL for every row
and column, and a busy event loop would keep it for a millisecond each time.
"""

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from aiordd.nodes.calls.memo.errors import MemoError
from aiordd.nodes.calls.memo.functions import Definition, Identity, difference
from aiordd.nodes.calls.memo.keys import KEY_BYTES

_APPLICATION_ID = int.from_bytes(b"aiom")
_VERSION = 1
_LOCK_SECONDS = 30
# A larger result is fetched by itself.
_SMALL_BYTES = 16 * 1024
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
    "CREATE TABLE names (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, function TEXT NOT NULL)",
    "CREATE TABLE results (name INTEGER, key BLOB, value BLOB NOT NULL, UNIQUE (name, key))",
)


class Database:
    """The results under one name. The file is opened, and made if need be, at the first exchange."""

    def __init__(self, path: str, name: str, function: Identity, adopts: bool) -> None:
        self.path, self._name, self._function, self._adopts = path, name, function, adopts
        self._connection: sqlite3.Connection | None = None

    def exchange(self, writes: Sequence[tuple[bytes, bytes]], reads: Sequence[bytes]) -> dict[bytes, bytes]:
        """Commits `writes`, and gives the values that there are for `reads`."""
        try:
            db = self._connection = self._connection or self._open()
            if writes:
                rows = ",".join([f"({self._id},?,?)"] * len(writes))
                db.execute(f"INSERT OR IGNORE INTO results VALUES {rows}", [*chain.from_iterable(writes)])
            return self._read(db, reads) if reads else {}
        except (OSError, OverflowError, sqlite3.OperationalError, sqlite3.DataError) as error:
            raise MemoError(f"the memo {self.path} cannot be used: {error}") from error
        except sqlite3.DatabaseError as error:
            raise self.damaged(error) from error

    def damaged(self, cause: object) -> MemoError:
        return MemoError(
            f"{self.path} is damaged, or is not a memo: {cause}. Restore it, or give the Memo another path."
        )

    def _read(self, db: sqlite3.Connection, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        where = f"FROM results WHERE name = {self._id} AND key"
        small = f"CASE WHEN length(value) <= {_SMALL_BYTES} THEN hex(value) ELSE '' END"
        query = f"SELECT group_concat(hex(key) || {small}) {where} IN ({','.join('?' * len(keys))})"
        [(rows,)] = db.execute(query, keys)
        found = {}
        for row in map(bytes.fromhex, rows.split(",") if rows else ()):
            key = row[:KEY_BYTES]
            found[key] = row[KEY_BYTES:] or db.execute(f"SELECT value {where} = ?", [key]).fetchall()[0][0]
        return found

    def _open(self) -> sqlite3.Connection:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        # Never opened if it exists: closing it would drop the locks of this process's other connections.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        db = sqlite3.connect(self.path, timeout=_LOCK_SECONDS, isolation_level=None)
        try:
            db.execute("BEGIN IMMEDIATE")
            self._id = self._register(db)
            db.execute("COMMIT")
            _use_write_ahead_log(db)
        except BaseException:
            db.close()
            raise
        return db

    def _register(self, db: sqlite3.Connection) -> int:
        if not os.path.getsize(self.path):
            os.chmod(self.path, 0o600)
            for statement in _SCHEMA:
                db.execute(statement)
        [(owner, version)] = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
        if owner != _APPLICATION_ID:
            raise self.damaged("it has another program's data")
        if version != _VERSION:
            raise MemoError(f"the memo {self.path} has format {version}, and this aiordd reads {_VERSION}")
        function = json.dumps(self._function)
        db.execute("INSERT OR IGNORE INTO names VALUES (NULL, ?, ?)", [self._name, function])
        [(name_id, stored)] = db.execute("SELECT id, function FROM names WHERE name = ?", [self._name])
        if stored != function:
            try:
                earlier = {route: Definition(*fields) for route, fields in json.loads(stored).items()}
            except (ValueError, TypeError) as error:
                raise self.damaged(error) from error
            if not self._adopts and (other := difference(earlier, self._function)):
                raise MemoError(
                    f"the name {self._name!r} in {self.path} has the results of {other}. Give each function "
                    "a name of its own. If this is the same call, run it once with Memo(..., adopt=True)."
                )
            db.execute("UPDATE names SET function = ? WHERE id = ?", [function, name_id])
        return int(name_id)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    """A commit then survives the process without waiting for the disk, and readers wait for no writer."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            break
        except sqlite3.OperationalError as error:  # SQLite does not wait for this one lock by itself.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    db.execute("PRAGMA synchronous = NORMAL")
