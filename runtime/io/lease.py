"""Keeping two live runs from one remote folder. Object storage has no locks, so a run keeps rewriting a file."""

import itertools
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import LEASE
from stepcell.runtime.io.remote import as_input_error, open_url
from stepcell.runtime.redaction import redact

log = logging.getLogger(__name__)

BEAT_SECONDS = 10.0


class Lease:
    """A run's hold on a remote folder. After a few missed heartbeats the run counts as dead, and may lose it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._filesystem, self._root = open_url(url)
        self._path = f"{self._root}/{LEASE}"
        self._own = {"host": socket.gethostname(), "pid": os.getpid(), "token": secrets.token_hex(8)}
        self._beats = itertools.count()

    @contextmanager
    def held(self) -> Iterator[None]:
        with as_input_error(self._url, "cannot be reached"):
            self._wait_out_holder()
        with suppress(Exception):  # Storage that cannot be written is reported by the first upload.
            self._write()
        done = threading.Event()
        beating = threading.Thread(target=self._beat, args=[done], daemon=True)
        beating.start()
        try:
            yield
        finally:
            done.set()
            beating.join()
            with suppress(Exception):
                if not self.is_lost():
                    self._filesystem.rm_file(self._path)

    def is_lost(self) -> bool:
        holder = self._read()
        return holder is not None and holder.get("token") != self._own["token"]

    def _wait_out_holder(self) -> None:
        holder = self._read()
        if holder is None or (
            holder.get("host") == self._own["host"] and not psutil.pid_exists(holder["pid"])
        ):
            return
        log.info("Another run has written to %s. Waiting to see whether it is alive.", redact(self._url))
        for _ in range(12):
            time.sleep(BEAT_SECONDS / 4)
            if (now := self._read()) is None:
                return
            if now != holder:
                raise InputError(
                    f"{redact(self._url)}: another run is writing there, from {now.get('host')}. "
                    "Wait for it, or pick another folder."
                )

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(Exception):  # Each storage's client has its own kinds, and none may end the run.
                if not self.is_lost():
                    self._write()

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._filesystem.cat_file(self._path)))
        except (FileNotFoundError, ValueError):
            return None

    def _write(self) -> None:
        if "s3" not in self._filesystem.protocol:
            self._filesystem.makedirs(self._root, exist_ok=True)
        self._filesystem.pipe_file(self._path, json.dumps(self._own | {"beat": next(self._beats)}).encode())
