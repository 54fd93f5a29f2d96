"""What programs may use stays there. To add a name, add its line to public_names.txt."""

import argparse
import inspect
import re
from importlib import import_module

import ucc_rs
from harness.paths import ROOT, TESTS
from ucc_rs._cli import _SUBCOMMANDS


def members(name, value):
    if inspect.ismodule(value):
        for each in value.__all__:
            yield from members(f"{name}.{each}", getattr(value, each))
    elif inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        yield f"{name}{bare}"
    else:
        yield name
    if inspect.isclass(value):
        ours = [each for each in value.__mro__ if each.__module__.startswith("ucc_rs")]
        for each in ours:
            for key, member in vars(each).items():
                if not key.startswith("_"):
                    yield from members(f"{name}.{key}", member)
            if inspect.isfunction(vars(each).get("__init__")):
                fields = re.findall(r"self\.([a-z]\w*)[: ]", inspect.getsource(each.__init__))
                yield from (f"{name}.{field}" for field in fields)


def flags():
    for word in _SUBCOMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"ucc_rs._cli.{word}").add_arguments(parser)
        yield f"ucc-rs {word}"
        yield from (f"ucc-rs {word} {flag}" for flag in parser._option_string_actions)


def variables():
    source = (ROOT / "rust/ucc-rs/src/base/settings.rs").read_text().partition("#[cfg(test)]")[0]
    return re.findall(r'"(UCC_RS_\w+)"', source)


def rust_items():
    for path in [*ROOT.glob("rust/ucc-rs/src/group/*.rs"), ROOT / "rust/ucc-rs-tch/src/lib.rs"]:
        for owner, body in re.findall(r"^impl (\w+) \{(.*?)^\}", path.read_text(), re.S | re.M):
            names = re.findall(r"(?<!hidden\)\]\n)    pub fn (\w+)", body)
            yield from (f"{owner}::{name}" for name in names)


def everything(world):
    keys = world.run(lambda rank, size: list(ucc_rs.describe()))[0]
    described = [f'ucc_rs.describe()["{key}"]' for key in keys]
    return {*members("ucc_rs", ucc_rs), *described, *flags(), *variables(), *rust_items()}


def test_the_public_names_are_those_listed(fresh):
    listed = (TESTS / "public_names.txt").read_text().splitlines()
    assert everything(fresh(1)) == set(listed)


def test_the_manual_has_every_variable_and_flag():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    words = {*variables(), *(line.split()[-1] for line in flags())}
    assert [word for word in words if not re.search(rf"{word}(?![\w-])", manual)] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
