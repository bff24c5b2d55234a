"""Every Python block in the README and the manual runs, page by page, top to bottom."""

import re
from pathlib import Path

import matplotlib
import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    torch.manual_seed(0)
    names = {"__name__": "example"}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), names)


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {path.name for path in ROOT.glob("docs/*.md")} - {"index.md"}
