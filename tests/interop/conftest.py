"""The npm packages that the interop tests run."""

import fcntl
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def node_modules() -> Path:
    """Installs what package.json pins, if it has changed. The programs are in `.bin`."""
    modules = HERE / "node_modules"
    stamp = modules / ".installed"
    with (HERE / "package.json").open() as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)  # Test processes may run side by side.
        wanted = manifest.read()
        if not stamp.exists() or stamp.read_text() != wanted:
            options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
            subprocess.run(["npm", "install", *options], cwd=HERE, check=True)
            stamp.write_text(wanted)
    return modules
