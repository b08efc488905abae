"""The command line's subcommands and flags, from its help."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

FLAG = re.compile(r"^ +((?:-\w, )?--\S+(?: <\S+)?)(.*(?:\n {10,}.*)*)", re.M)
VALUES = re.compile(r"\[possible values: (.*?)\]")
# A default in several words is prose, which may be reworded.
DEFAULT = re.compile(r"\[default: \S+\]")


def help_of(binary: Path, *subcommand: str) -> str:
    return subprocess.run([binary, *subcommand, "-h"], stdout=subprocess.PIPE, text=True, check=True).stdout


def flags(page: str) -> Iterator[str]:
    yield re.findall(r"^Usage: .*", page, re.M)[0]
    for flag, meaning in FLAG.findall(page):
        yield " ".join([flag, *DEFAULT.findall(meaning)])
        for values in VALUES.findall(meaning):
            yield from (f"{flag.split()[0]} {value}" for value in values.split(", "))


def command_lines(binary: Path) -> Iterator[str]:
    page = help_of(binary)
    yield from (f"$ shardstep: {line}" for line in flags(page))
    for name in re.findall(r"^  (\w\S*)  ", page, re.M):
        if name != "help":
            yield from (f"$ shardstep {name}: {line}" for line in flags(help_of(binary, name)))
