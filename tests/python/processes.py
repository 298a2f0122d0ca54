"""Running Python in a new process that imports the package under test."""

import os
import subprocess
import sys
from pathlib import Path

import expertile as et

PACKAGE = Path(et.__file__).parent


def start(*arguments, package=PACKAGE, environment=None, **options):
    """`environment` changes this process's. None in it removes a variable."""
    paths = os.pathsep.join(map(str, [package.parent, Path(__file__).parent]))
    changed = os.environ | {"PYTHONPATH": paths} | (environment or {})
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in changed.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def python(*arguments, **options):
    return output_of(start(*arguments, **options))
