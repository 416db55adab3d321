"""Verdicts by the hash of their question, in SQLite. A cache that breaks costs calls, never a verdict."""

import asyncio
import json
import logging
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from judgeloop_common.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT_VERSION = 1
MAX_VERDICTS = 1_000_000
_APPLICATION_ID = int.from_bytes(b"JLVC")
_WRITE_SECONDS = 0.5


class VerdictCache:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "verdict-cache")
        self._unwritten: dict[bytes, str] = {}
        self._warned = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with self._thread:
            self._db = await self._in_thread(self._open)
            writing = asyncio.create_task(self._write_forever())
            try:
                yield
            finally:
                writing.cancel()
                self._thread.submit(self._write, self._unwritten)
                self._thread.submit(self._db.close)

    async def get(self, key: bytes) -> Any:
        stored = self._unwritten.get(key) or await self._in_thread(self._read, key)
        return stored and json.loads(stored)

    def put(self, key: bytes, verdict: Any) -> None:
        self._unwritten[key] = json.dumps(verdict)

    async def _write_forever(self) -> None:
        """In batches, since a commit can take a shared file system longer than a verdict takes."""
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            if batch := self._unwritten:
                self._unwritten = {}
                await asyncio.shield(self._in_thread(self._write, batch))

    def _in_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _open(self) -> sqlite3.Connection:
        """With the default journal, because shared file systems cannot do WAL."""
        advice = "Delete it, or set judge.cache to another file."
        try:
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            db = sqlite3.connect(self._path or "")  # "" is a temporary file that SQLite removes
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    db.execute("CREATE TABLE verdicts (key BLOB UNIQUE NOT NULL, verdict TEXT NOT NULL)")
                    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                found = db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"Cannot open the verdict cache {self._path}: {error}. {advice}") from None
        if found != (_APPLICATION_ID, FORMAT_VERSION):
            db.close()
            raise InputError(f"{self._path} is not a verdict cache of format {FORMAT_VERSION}. {advice}")
        return db

    def _read(self, key: bytes) -> str | None:
        try:
            rows = self._db.execute("SELECT verdict FROM verdicts WHERE key = ?", (key,)).fetchall()
        except sqlite3.Error as error:
            self._warn(error)
            return None
        return rows[0][0] if rows else None

    def _write(self, batch: dict[bytes, str]) -> None:
        try:
            with self._db as db:
                db.executemany("INSERT OR IGNORE INTO verdicts VALUES (?, ?)", batch.items())
                db.execute(
                    "DELETE FROM verdicts WHERE rowid <= (SELECT max(rowid) FROM verdicts) - ?",
                    (MAX_VERDICTS if self._path else MAX_VERDICTS // 10,),
                )
        except sqlite3.Error as error:
            self._warn(error)

    def _warn(self, error: sqlite3.Error) -> None:
        if not self._warned:
            log.warning("The verdict cache is not working (%s). Judging goes on without it.", error)
        self._warned = True
