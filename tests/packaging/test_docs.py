"""The pages that guide a newcomer through the code name only files that are there."""

import re

import pytest

from harness.paths import ROOT


@pytest.mark.parametrize(
    "page", ["architecture.md", "algorithms.md", "contributing.md", "testing.md"]
)
def test_every_source_path_of_a_page_exists(page):
    text = (ROOT / "docs" / page).read_text()
    paths = re.findall(r"`(\w[\w-]*/[\w/-]*(?:\.(?:rs|cpp|h|py|txt))?)`", text)
    found = [(ROOT / path).exists() or (ROOT / "rust/ucc-rs/src" / path).exists() for path in paths]
    assert paths and [path for path, exists in zip(paths, found, strict=True) if not exists] == []
