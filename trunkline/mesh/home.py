"""A node's private files: sockets, locks, logs and its key."""

import fcntl
import hashlib
import hmac
import os
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from trunkline.core.settings import Settings
from trunkline.core.settings.kinds import SettingError

_LONGEST_DIRECTORY = 68  # With a name of up to 33 bytes, within the 104 of a socket's path.


class Record(NamedTuple):
    """What a process's lock file says."""

    pid: int | None  # None if it is not running.
    starts: int


_claimed: dict[Path, Record] = {}


class Home:
    def __init__(self, settings: Settings) -> None:
        self._secret = settings.cluster_secret
        self.state = settings.state_dir.resolve()
        self.logs = self.state / "logs"
        self.run = self.state / "run"
        if len(bytes(self.run)) > _LONGEST_DIRECTORY:
            self.run = Path("/tmp", f"trunkline-{_short(str(self.state))}")

    def create(self) -> None:
        try:
            for directory in self.state, self.logs, self.run:
                directory.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SettingError("state_dir", f"{error.filename}: {error.strerror}") from None
        found = self.run.lstat()
        if found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise SettingError("state_dir", f"{self.run} must be a directory private to this user")

    def socket(self, name: str) -> Path:
        """Where a process listens. The embedded broker's is `socket("broker")`."""
        return self.run / f"{name if len(name.encode()) <= 28 else _short(name)}.sock"

    def address(self, name: str) -> str:
        return f"ipc://{self.socket(name)}"

    def key(self, purpose: str) -> bytes:
        """A 32-byte key that all processes share, and in a cluster all nodes."""
        return hmac.digest(self._root_key, purpose.encode(), "sha256")

    @cached_property
    def _root_key(self) -> bytes:
        if self._secret:
            return self._secret.encode()
        path = self.state / "key"
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")
            draft.touch(0o600)
            draft.write_bytes(secrets.token_bytes(32))
            with suppress(FileExistsError):  # Processes start together; the first one wins.
                path.hardlink_to(draft)
            draft.unlink()
        return path.read_bytes()

    def claim(self, name: str) -> int | None:
        """Become the only process of this name. Returns the lock's descriptor; None if taken."""
        fd = os.open(self.run / f"{name}.pid", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # A POSIX lock, which children do not inherit. It survives `exec` if `fd` does.
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(fd)
            return None
        record = os.getpid(), _read(fd)[1] + 1
        _claimed[self.run / name] = Record(*record)
        with suppress(OSError):  # Written in place, so a full disk rarely matters.
            os.pwrite(fd, b"%10d %10d\n" % record, 0)
        return fd

    def record(self, name: str) -> Record:
        if own := _claimed.get(self.run / name):  # Opening one's own lock would release it.
            return own
        try:
            fd = os.open(self.run / f"{name}.pid", os.O_RDWR)
        except FileNotFoundError:
            return Record(None, 0)
        try:
            pid, starts = _read(fd)
            try:
                os.lockf(fd, os.F_TEST, 0)
            except OSError:
                return Record(pid or None, starts)
            return Record(None, starts)
        finally:
            os.close(fd)


def _read(fd: int) -> tuple[int, int]:
    pid, starts = os.pread(fd, 32, 0).split() or (b"0", b"0")
    return int(pid), int(starts)


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
