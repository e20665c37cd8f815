"""Reports built from real censuses of this process, at any number of ranks."""

import json
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from petsctorch.memory import outputs, probes
from petsctorch.memory.census import take_census
from petsctorch.memory.report import build_report
from petsctorch.memory.saved import load_report
from petsctorch.memory.units import format_size, parse_size

MARKUP = '</title><script>alert("x")</script>[bold]\x1b[2J\udcff'


def journal(rank, census, host="node", place=None):
    grown = census | {"rss": census["rss"] + rank * 2**20, "peak_rss": 2**33 + rank % 700 * 2**20}
    pss, uss = probes.pss_and_uss() if rank == 0 else (2**20, 2**19)
    records = [
        {"kind": "start", "host": host},
        {"kind": "at", "place": place, "grew": 2**20},
        {"kind": "shares", "rss": grown["rss"], "pss": pss, "uss": uss},
        {"kind": "census", **grown},
        {"kind": "end", "code": 0, "cost": 0.0},
    ]
    return [record | {"seconds": float(n)} for n, record in enumerate(records)]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self._pieces = [], set(), []
        self.feed(source)
        self.text = "".join(self._pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self._pieces.append(text)


def test_a_thousand_ranks_fit_on_a_screen():
    census = take_census(None)
    journals = [journal(rank, census, f"node{rank // 10}") for rank in range(1000)]
    journals[123][-1] = {"kind": "exit", "seconds": 4.0, "code": -9, "cost": 0.0, "peak_rss": 1}
    journals[500] = []
    report = build_report(journals, ["sim.py"])
    lines = outputs.as_text(report).splitlines()
    assert len(lines) < 70 and max(map(len, lines)) <= 100
    assert lines[1].startswith("Rank 123 was killed by SIGKILL")
    assert lines[2] == "Rank 500 left no record" and "Worst rank: 699 on node69" in lines[3]
    assert outputs.as_html(report).count("<details") == 1000


def test_names_and_source_lines_stay_text(tmp_path):
    (script := tmp_path / "<img src=x>.py").write_text("x = 1  # <b onclick=x>[red]&amp;\n")
    records = journal(0, take_census(None), host=MARKUP, place=[str(script), 1])
    mark = {"name": MARKUP, "runs": 1, "start": 0, "entered": 0, "change": 0, "highest": 1}
    records.insert(1, {"kind": "phase", "seconds": 0.5, "finished": True, "exact": True} | mark)
    report = build_report([records], [MARKUP])
    outputs.save(tmp_path / "page.html", outputs.as_html(report))
    page, text = Page((tmp_path / "page.html").read_text()), outputs.as_text(report)
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert not {"src", "href", "onclick"} & page.attributes
    for shown in page.text, text:
        assert "<b onclick=x>[red]&amp;" in shown and "<img src=x>.py:1" in shown
        assert '<script>alert("x")</script>[bold]\\x1b[2J\\udcff' in shown


def test_a_system_without_proc_or_glibc_gets_missing_and_not_zero(monkeypatch):
    monkeypatch.setattr(probes, "proc_figures", lambda *_: {})
    monkeypatch.setattr(probes, "_malloc_info", lambda: None)
    report = build_report([journal(0, take_census(None))], ["sim.py"])
    (rank,), (node,) = report["ranks"], report["nodes"]
    assert rank["rss"] > 0 and node["pss"] is None and node["peak"] is None
    for name in "pss", "uss", "live_heap":
        assert rank[name] is None and rank["basis"][name] == "missing"
    assert rank["last"]["owners"]["freed"] == {"bytes": None, "basis": "missing"}
    assert "missing  missing    missing  finished" in outputs.as_text(report)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_reads_back(tmp_path, encoding):
    report = build_report([journal(0, take_census(None))], ["sim.py"])
    (path := tmp_path / "report.json").write_text(json.dumps(report, indent=1), encoding=encoding)
    assert load_report(path) == report
    path.write_text(json.dumps(report | {"version": 3}))
    with pytest.raises(ValueError, match="format version 3"):
        load_report(path)


@given(st.integers(0, 2**55))
def test_a_printed_size_reads_back(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.006)


def test_units_are_binary_unless_spelled_decimal():
    assert [parse_size(text) for text in ("2g", "2 GiB", "2GB")] == [2**31, 2**31, 2 * 10**9]
