"""python -m tests.chaos [--seed N] [--faults N] [--soak MINUTES]"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos import disk


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and their order")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--only", default="", help='only faults that match, as in "kill|gate"')
    parser.add_argument("--soak", type=float, metavar="MINUTES", help="churn, and no faults")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("this reads /proc, so it needs Linux")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.soak:
        from tests.chaos.soak import soak

        directory = Path(tempfile.mkdtemp(prefix="trunkline-soak-"))
        wrong = soak(directory, options.soak)
    else:
        private = disk.enter_namespace()
        from tests.chaos.run import chaos

        directory = Path(tempfile.mkdtemp(prefix="trunkline-chaos-"))
        wrong = chaos(directory, private, options.seed, options.faults, options.only)
    if wrong:
        sys.exit("\n".join(["", *wrong[:200], f"FAILED: {len(wrong)}. Logs: {directory}"]))
    shutil.rmtree(directory)
    print("\nPASSED")


main()
