"""The CPU time and memory of a gateway's processes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

ECHO_SERVER = str(Path(__file__).parent / "echo" / "stdio.py")


def members(roots: Iterable[int]) -> dict[int, str]:
    """The name of each process at or under the roots, less the echo servers."""
    children = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((path / "stat").read_bytes().rpartition(b") ")[2].split()[1])
            children[parent].append(int(path.name))
    names, tree = {}, list(roots)
    for pid in tree:
        tree += children[pid]
        with suppress(OSError):
            argv = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if argv[1:2] != [ECHO_SERVER]:
                names[pid] = _name(argv)
    return names


def _name(argv: list[str]) -> str:
    if "service" in argv:
        return argv[argv.index("service") + 1]
    if "-m" in argv:
        module, following = argv[argv.index("-m") + 1 :][:2]
        return following if module == "trunkline" else module.removeprefix("trunkline.")
    return Path(argv[0]).name.replace("mosquitto", "broker")


def cpu(processes: dict[int, str]) -> dict[int, float]:
    """Seconds, from each process's CPU clock: the ticks in /proc are too coarse for short runs."""
    seconds = {}
    for pid in processes:
        with suppress(OSError):
            seconds[pid] = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.
    return seconds


def pss(roots: Iterable[int]) -> dict[str, float]:
    """MiB, by process name."""
    sizes: Counter[str] = Counter()
    for pid, name in members(roots).items():
        with suppress(OSError, IndexError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            sizes[name] += int(rollup.partition("\nPss:")[2].split()[0])
    return {name: size / 1024 for name, size in sizes.items()}
