"""A disk for the state directory that can be filled without harm to the machine."""

import errno
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

MIB = 64
_INSIDE = "CHAOS_OUTER_NAMESPACE"
_UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def enter_namespace():
    """Start this program again with mounts of its own. False if the system does not allow it."""
    namespace = os.readlink("/proc/self/ns/mnt")
    if os.environ.get(_INSIDE, namespace) != namespace:
        return True
    if shutil.which("unshare") and not subprocess.run([*_UNSHARE, "true"]).returncode:
        command = [*_UNSHARE, sys.executable, "-m", "tests.chaos", *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: namespace})
    return False


@contextmanager
def small(directory):
    """Mount a tmpfs, and keep a copy of the logs that were written to it."""
    directory.mkdir()
    options = f"size={MIB}m,mode=700"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", directory], check=True)
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            shutil.copytree(directory / "logs", directory.parent / "logs")
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def full(directory):
    assert directory.is_mount()
    filler = directory / "filler"
    try:
        with filler.open("wb", buffering=0) as output:
            try:
                for _ in range(MIB + 1):
                    output.write(bytes(2**20))
                raise AssertionError(f"{directory} holds more than {MIB} MiB")
            except OSError as error:
                assert error.errno == errno.ENOSPC
        yield
    finally:
        filler.unlink()


@contextmanager
def unwritable(pids):
    """Without a tmpfs: the processes, and those that they start, can write to no file."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(value):
        for pid in filter(None, pids()):
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, value)

    limit((64, usual[1]))  # A process's lock file is rewritten in place, which a full disk allows.
    try:
        yield
    finally:
        limit(usual)
