"""Checks that each folder includes only the folders that it may use."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A folder may also use itself, and whatever these may use.
USES = {
    "include": [],
    "src/numeric": [],
    "src/device": ["src/numeric"],
    "src/base": ["include"],
    "src/jit": ["src/base"],
    "src/ops": ["src/base", "src/numeric"],
    "src/io": ["src/base", "src/numeric"],
    "src/tile": ["include", "src/numeric"],
    "src/cpu": ["src/ops", "src/tile"],
    "src/cuda": ["src/ops", "src/tile", "src/jit", "src/device"],
    "src/api": ["src/cpu", "src/cuda", "src/io"],
    "reference": ["include"],
    "cli": ["reference"],
    "examples": ["include"],
    "python": ["include"],
}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def reach(folder: str) -> set[str]:
    return {folder}.union(*map(reach, USES[folder]))


def folder_of(path: Path) -> str | None:
    return next((folder for folder in USES if path.is_relative_to(ROOT / folder)), None)


def faults(source: Path) -> Iterator[str]:
    folder = folder_of(source)
    name = source.relative_to(ROOT)
    if folder is None:
        yield f"{name}: its folder is missing from USES in {Path(__file__).name}"
        return
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            for base in (source.parent, ROOT / "include", ROOT / "src", ROOT):
                header = (base / match[1]).resolve()
                if header.is_file() and folder_of(header) not in reach(folder):
                    yield f"{name}:{number}: {folder} may not use {header.relative_to(ROOT)}"


def main() -> int:
    tops = {Path(folder).parts[0] for folder in USES}
    sources = sorted(
        path
        for top in tops
        for path in (ROOT / top).rglob("*")
        if path.suffix in {".cpp", ".hpp", ".cu", ".cuh"}
    )
    found = [fault for source in sources for fault in faults(source)]
    print(*found, f"folder directions: {len(found)} faults in {len(sources)} files", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
