#!/usr/bin/env python3
"""Fails if the files of a crate import each other in a cycle. Usage: import-cycles.py SOURCE_FOLDER

It reads the `use` statements at the top level of each file, which must name the module that defines an item.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]


def module_of(file: Path) -> Module:
    parts = file.with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


def paths(tree: str) -> Iterator[Module]:
    """The paths in a tree such as `a::{b, c::{d, e}}`."""
    prefixes: list[Module] = [()]
    for path, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        names = prefixes[-1] + tuple(re.findall(r"\w+", path.split(" as ")[0]))
        if end == "{":
            prefixes.append(names)
        elif path.strip():
            yield names
        if end == "}":
            prefixes.pop()


def imported(importer: Module, path: Module, modules: set[Module]) -> Module | None:
    """The innermost module that `path` names, if that is in this crate."""
    found = importer
    if path[0] not in ("crate", "self", "super") and (*importer, path[0]) not in modules:
        return None
    for name in path:
        if name == "crate":
            found = ()
        elif name == "super":
            found = found[:-1]
        elif (*found, name) in modules:
            found = (*found, name)
        elif name != "self":
            break
    return found


def main() -> None:
    root = Path(sys.argv[1])
    files = {module_of(file.relative_to(root)): file for file in root.rglob("*.rs")}
    modules, order = set(files), graphlib.TopologicalSorter[Path]()
    for module, file in files.items():
        for tree in re.findall(r"^(?:pub\S* )?use ([^;]*);", file.read_text(), re.MULTILINE):
            targets = (imported(module, path, modules) for path in paths(tree))
            order.add(file, *(files[target] for target in targets if target is not None and target != module))
    try:
        order.prepare()
    except graphlib.CycleError as error:
        sys.exit("each of these files imports the next:\n" + "\n".join(map(str, reversed(error.args[1]))))


if __name__ == "__main__":
    main()
