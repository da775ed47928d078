"""Reads which modules of a Rust crate use which, from the text of its files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Name = tuple[str, ...]

NOISE = re.compile(r"//[^\n]*|'(?:\\.|[^\\'])'|r#\".*?\"#|\"(?:\\.|[^\\\"])*\"", re.S)
FOR_TESTS = r"#\[cfg\((?:\w+\()?(?:test\b|feature = \"testing\")[^\n]*\n"
USE = re.compile(r"\buse ([^;]+);")
PATH = re.compile(r"(?<![\w:])[a-z_]\w*(?:::\w+)+")
IMPL = re.compile(r"^impl(?:<[^{]*?>)? (\w+)(?:<[^{]*>)?\s*\{(.*?)^\}", re.M | re.S)


@dataclass
class Module:
    """One file, without its comments, literals and tests."""

    code: str
    imports: dict[str, Name]


def flatten(tree: str) -> Iterator[str]:
    """`a::{b, c}` gives `a::b` and `a::c`."""
    inner = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if not inner:
        yield from (it.strip().removesuffix("::self") for it in tree.split(",") if it.strip())
        return
    paths = ",".join(inner[1] + it for it in flatten(inner[2]))
    yield from flatten(tree[: inner.start()] + paths + tree[inner.end() :])


def read(file: Path, name: Name = ()) -> dict[Name, Module]:
    """The module in this file, and all below it."""
    text = re.split(FOR_TESTS + r"mod \w+ \{", file.read_text())[0]
    code = NOISE.sub("", re.sub(FOR_TESTS + r"[^;{]*;", "", text))
    imports = {}
    for tree in USE.findall(code):
        for imported in flatten(tree):
            path, _, alias = imported.partition(" as ")
            imports[alias or path.split("::")[-1]] = tuple(path.split("::"))
    modules = {name: Module(code, imports)}
    folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for child, end in re.findall(r"^(?:pub\S* )?mod (\w+)(;| \{)", code, re.M):
        flat = folder / f"{child}.rs"
        if end == ";":
            modules |= read(flat if flat.exists() else folder / child / "mod.rs", (*name, child))
        else:
            modules[(*name, child)] = Module("", {})
    return modules


def definer(modules: dict[Name, Module], at: Name, path: Name) -> Name | None:
    """The module that defines what a path names, past any re-exports. None for another crate's."""
    first = path[0]
    if first not in ("crate", "self", "super") and (*at, first) not in modules:
        imported = modules[at].imports.get(first)
        is_alias = imported and imported[0] != first
        return definer(modules, at, (*imported, *path[1:])) if imported and is_alias else None
    for index, word in enumerate(path):
        if word in ("crate", "self", "super"):
            at = {"crate": (), "self": at, "super": at[:-1]}[word]
        elif (*at, word) in modules:
            at = (*at, word)
        elif word in modules[at].imports:
            return definer(modules, at, path[index:])
        else:
            break
    return at


def uses(modules: dict[Name, Module]) -> dict[tuple[Name, Name], str]:
    """Each pair of a module and one that it uses, with an example."""
    found: dict[tuple[Name, Name], str] = {}
    impls = []
    for name, module in modules.items():
        inline = [tuple(it.split("::")) for it in PATH.findall(USE.sub("", module.code))]
        for path in [*module.imports.values(), *inline]:
            if (used := definer(modules, name, path)) is not None:
                found.setdefault((name, used), path[-1])
        for kind, body in IMPL.findall(module.code):
            owner = definer(modules, name, (kind,)) if kind in module.imports else name
            impls.append(((owner, kind), name, body))
    # A method that is called on `self` needs no import, wherever it is defined.
    for kind, caller, body in impls:
        called = set(re.findall(r"\b(?:self\s*\.|Self::)(\w+)\(", body))
        for other, callee, defined in impls:
            if other == kind and (both := called & set(re.findall(r"\bfn (\w+)", defined))):
                found.setdefault((caller, callee), f"{kind[1]}::{min(both)}")
    return {pair: example for pair, example in found.items() if pair[0] != pair[1]}
