"""Keeps in SQLite what the updates have changed, so that its size follows the graph's.

Removing an edge deletes its row. Each row has the number of its change, so that a graph which was
exported later can go on from there. For that, a removal is kept too, and a restart reads it only if
the graph itself has such an edge. Nodes go by the user's own ids, if they have any.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.files.disk import sync_folder

FORMAT = 1
FILE_NAME = "journal.sqlite"
REMEMBERED_CHANGES = 100_000
_APPLICATION = int.from_bytes(b"RGAT", "big")
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE journal (graph TEXT, first_change INTEGER, last_change INTEGER);
INSERT INTO journal VALUES (NULL, 1, 0);
CREATE TABLE nodes (change INTEGER, type TEXT, id, dtype TEXT, row BLOB, attributes TEXT);
CREATE TABLE edges (change INTEGER, relation TEXT, source, target, attributes TEXT);
CREATE INDEX edges_by_pair ON edges (relation, source, target);
CREATE TABLE removals (
    change INTEGER, relation TEXT, source, target, is_in_graph INTEGER,
    PRIMARY KEY (relation, source, target)
) WITHOUT ROWID;
CREATE INDEX removals_from_graph ON removals (relation) WHERE is_in_graph;
CREATE TABLE replaced_rows (
    change INTEGER, type TEXT, id, dtype TEXT, row BLOB, PRIMARY KEY (type, id)
);
CREATE TABLE answers (change INTEGER PRIMARY KEY, request TEXT UNIQUE, digest BLOB, answer TEXT);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class JournalError(InputError):
    """The journal could not be read or written. It is as it was."""


class LostStateError(RunError):
    """A change is in the journal and not in the graph, which only a restart can mend."""


class Journal:
    """One thread at a time may use this. Only one process can have a folder's journal open."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / FILE_NAME
        with writing(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync_folder(folder.resolve().parent)
        with self._explaining():
            self.sql = sqlite3.connect(self.file, 0, isolation_level=None, check_same_thread=False)
        try:
            with self._explaining():
                self._prepare()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Returns only once all that was written within it is on the disk."""
        with self._explaining():
            self.sql.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.sql.execute("COMMIT")
            finally:
                self.sql.rollback()

    @property
    def last_change(self) -> int:
        with self._explaining():
            return self.sql.execute("SELECT last_change FROM journal").fetchone()[0]

    def answer_to(self, request: str) -> tuple[bytes, str] | None:
        """Also returns the digest of what the request with that id had."""
        with self._explaining():
            query = "SELECT digest, answer FROM answers WHERE request = ?"
            return next(iter(self.sql.execute(query, [request]).fetchall()), None)

    def remember(self, change: int, request: str, digest: bytes, answer: str) -> None:
        row = change, request, digest, answer
        self.sql.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", row)

    def advance_to(self, change: int) -> None:
        self.sql.execute("UPDATE journal SET last_change = ?", [change])
        self.sql.execute("DELETE FROM answers WHERE change <= ?", [change - REMEMBERED_CHANGES])

    def bind(self, graph: str, first_change: int | None) -> bool:
        """Makes this the journal of the graph with that digest. Says whether that is new."""
        own, first, last = self.sql.execute("SELECT * FROM journal").fetchone()
        if first_change is None and own != graph and first <= last:
            raise InputError(
                f"{self.file} has the changes {first} to {last}, which were made to another graph. "
                "Put that graph back, or start the server with --state-from and the first change "
                f"that this one lacks, which is {last + 1} if it has them all"
            )
        first_change = first_change or first
        if not first <= first_change <= last + 1:
            raise InputError(f"--state-from must be {first} to {last + 1}, for {self.file}")
        for table in (
            ("nodes", "edges", "removals", "replaced_rows") if first_change > first else ()
        ):
            self.sql.execute(f"DELETE FROM {table} WHERE change < ?", [first_change])
        if (own, first) != (graph, first_change):
            self.sql.execute(
                "UPDATE journal SET graph = ?, first_change = ?", [graph, first_change]
            )
        return own != graph

    def close(self) -> None:
        self.sql.close()

    def _prepare(self) -> None:
        sql = self.sql
        sql.execute("PRAGMA locking_mode = EXCLUSIVE")
        application, number, tables = (
            sql.execute(query).fetchone()[0]
            for query in ("PRAGMA application_id", "PRAGMA user_version", "PRAGMA schema_version")
        )
        if tables and application != _APPLICATION:
            raise InputError(f"{self.file} is another program's database")
        if number > FORMAT:
            raise InputError(f"{self.file} has format {number}: upgrade rgat-bench")
        # On macOS, only `fullfsync` reaches the disk.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
            sql.execute(f"PRAGMA {pragma}")
        if not number:
            sql.executescript(_SCHEMA)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            cause = "another server is using it" if "locked" in str(error) else error
            raise JournalError(f"the journal {self.file} cannot be used: {cause}") from error
