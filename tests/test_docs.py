"""Every Python block in the README and the manual runs, in order within its page."""

import re
from pathlib import Path

import pytest

import dynx as dsx

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("x64", [False])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, x64, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S), {"__name__": "page"}
    for block in blocks:
        exec(compile(block, str(page), "exec", dont_inherit=True), names)
    assert names["dsx"] is dsx


def test_each_public_name_has_an_example_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in dsx.__all__:
        assert f"dynx.{name}\n" in reference
        assert name in ("EMResult", "FitResult", "Score", "Mixture") or ">>>" in getattr(dsx, name).__doc__
