import dataclasses
from html.parser import HTMLParser

import pytest
from PIL import Image

from ravine.compare import Entrant, race, write_animation, write_report

ODD = '<script>alert("$\\x$")</script> & \x1b[31m_汉'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def results():
    found = race("valley", [Entrant("adam", label=ODD), "hf", Entrant("sgd", {"lr": 9})], seconds=2)
    return dataclasses.replace(found, problem=ODD, notes=[ODD])


def test_the_page_stands_alone_and_keeps_names_as_text(results, tmp_path):
    write_report(results, tmp_path / "report.html", tmp_path / "paths.gif")
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags and page.text.count(ODD) > 4
    assert results.results[0].code in page.text
    assert len(page.sources) == 5 + 3 + 1 and all(s.startswith("data:image/") for s in page.sources)
    with Image.open(tmp_path / "paths.gif") as gif:
        assert gif.n_frames > 3
    assert "\x1b" not in str(results)


def test_a_race_that_nobody_finished_still_reports(tmp_path):
    results = race("saddle", "lm", seconds=0.2)
    write_report(results, tmp_path / "report.html")
    assert "No optimizer finished" in Page(tmp_path / "report.html").text
    with pytest.raises(ValueError, match="two parameters"):
        write_animation(results, tmp_path / "paths.gif")
