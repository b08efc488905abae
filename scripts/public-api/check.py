#!/usr/bin/env python3
"""Compares the public API and the command line with their snapshot, tests/public-api.txt."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from flags import command_lines
from items import crate_lines

ROOT = Path(__file__).resolve().parents[2]
SNAPSHOT = ROOT / "tests/public-api.txt"
UPDATE = "scripts/public-api/check.py --update"


def cargo(*arguments: str) -> str:
    environment = os.environ | {"RUSTDOCFLAGS": "-D warnings"}
    done = subprocess.run(["cargo", *arguments], stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment)
    if done.returncode != 0:
        sys.exit(f"cargo {arguments[0]} failed")
    return done.stdout


def current_lines(binary: Path | None) -> set[str]:
    target = Path(json.loads(cargo("metadata", "--no-deps", "--format-version=1"))["target_directory"])
    cargo("doc", "--locked", "--workspace", "--features=mpi", "--no-deps", "--lib")
    if binary is None:
        cargo("build", "--locked")
    return {*crate_lines(target / "doc"), *command_lines(binary or target / "debug/shardstep")}


def report(heading: str, sign: str, lines: set[str]) -> None:
    if lines:
        print(heading, *(f"  {sign} {line}" for line in sorted(lines)), sep="\n", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="write the snapshot anew")
    parser.add_argument("--binary", type=Path, help="a shardstep that is already built")
    arguments = parser.parse_args()

    current = current_lines(arguments.binary)
    recorded = set(SNAPSHOT.read_text("utf-8").splitlines())
    report("Removed from the public API, or changed:", "-", recorded - current)
    report("New in the public API:", "+", current - recorded)
    if arguments.update:
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(current)), "utf-8")
    elif recorded - current:
        sys.exit(f"error: that can break users. Restore it or, if the change is meant, run `{UPDATE}`")
    elif current - recorded:
        sys.exit(f"error: the snapshot lacks these additions. Run `{UPDATE}`, and commit the result")


if __name__ == "__main__":
    main()
