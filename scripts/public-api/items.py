"""The items of the `shardstep` crate, from the pages of `cargo doc`. Stable rustdoc has no other output."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

# Types of other crates, whose members are those crates' promise.
FOREIGN = {"bf16", "f16"}
# Sections that repeat what other pages or crates declare.
REPEATED = ("blanket-implementations", "deref-methods")
# What the compiler implements by itself, other than `Send` and `Sync`, and what a type does not implement.
INCIDENTAL = re.compile(r"(!\w+|Freeze|\w*Unpin|\w*UnwindSafe|StructuralPartialEq) for ")
FOR_NUMBER = re.compile(r"impl \S+ for [fiu](\d+|size)\b")

SECTION = re.compile(r'<h2 id="([^"]+)" class="(?:[^"]* )?section-header')
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.S)
MEMBER = re.compile(r'<section id="([^".]+)[^"]*" class="([^"]*)">.*?class="code-header">(.*?)</h[34]>', re.S)
FIELD = re.compile(r'<span id="(?:structfield|variant\.(\w+)\.field)\.[^>]*>.*?<code>(.*?)</code>', re.S)


def text(markup: str) -> str:
    """Code on one line, however rustdoc has wrapped it."""
    code = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    code = " ".join(code.replace("ⓘ", "").split())
    return re.sub(r"\( (.*?), \)", r"(\1)", code).rstrip(",;")


def declaration(page: str) -> str:
    """The item without its members, but with the note that some fields are private."""
    code = text(DECLARATION.findall(page)[0])
    return code.split("{")[0].rstrip(", ") + (" { .. }" if "{" in code and "private fields" in code else "")


def members(section: str, markup: str) -> Iterator[str]:
    for variant, field in FIELD.findall(markup):
        yield f"field {variant + '.' if variant else ''}{text(field)}"
    is_of_trait = section.endswith(("-implementations", "implementors", "foreign-impls"))
    header = ""
    for kind, classes, code in MEMBER.findall(markup):
        code = text(code)
        if "impl" in classes.split():
            header = code
            if is_of_trait and not INCIDENTAL.search(code):
                yield code
        elif section == "variants":
            yield f"variant {code}"
        elif not header:
            yield f"{section.split('-')[0]} {code}"
        elif not is_of_trait or kind == "associatedtype":
            yield code if re.fullmatch(r"impl \w+", header) else f"{code} [{header}]"


def page_members(page: str) -> Iterator[str]:
    parts = SECTION.split(page)
    for section, markup in zip(parts[1::2], parts[2::2]):
        if not section.startswith(REPEATED):
            yield from members(section, markup)


def crate_lines(docs: Path) -> Iterator[str]:
    def read(crate: str, file: str) -> str:
        return (docs / crate / file).read_text("utf-8")

    for export in re.findall(r"<code>(pub use .*?)</code>", read("shardstep", "index.html")):
        yield f"crate: {text(export)}"
    for file, name in re.findall(r'<li><a href="([^"#]+)">(.*?)</a>', read("shardstep", "all.html")):
        if name in FOREIGN:
            yield f"crate: pub use half::{name}"
            continue
        page = read("shardstep", file)
        lines = [declaration(page)]
        if not file.startswith("type."):
            lines += page_members(page)
        # The page of a re-export lacks impls such as `Mul<Tensor> for f64`.
        if (docs / "shardstep_engine" / file).exists():
            lines += filter(FOR_NUMBER.search, page_members(read("shardstep_engine", file)))
        yield from (f"{name}: {line}" for line in lines)
