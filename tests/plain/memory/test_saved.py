"""Reports and records of version 1, as they were written, re-saved and damaged."""

import json
import shutil

import pytest
from support.damage import damaged, memory_capped
from support.launch import ROOT

from petsctorch.memory import outputs, sections
from petsctorch.memory.saved import load_report

REPORT = ROOT / "tests" / "samples" / "memory-report-1.json"
RECORDS = ROOT / "tests" / "samples" / "memory-records-1"
JOURNAL = (RECORDS / "rank-0.jsonl").read_text()


def loaded(folder, source, content):
    """Load `content` in the place of the sample report, or of the sample's journal."""
    path = folder / ("rank-0.jsonl" if source is RECORDS else "report.json")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with memory_capped():
        return load_report(folder if source is RECORDS else path)


def show_or_refuse(folder, source, content):
    """Return whether it was shown, in every form, rather than refused in one line."""
    try:
        report = loaded(folder, source, content)
    except ValueError as error:
        assert str(error).startswith(str(folder)) and "\n" not in str(error)
        return False
    sections.comparison_section(report, report)
    # The page has all of the text's tables, and takes far less time.
    assert outputs.as_html(report).endswith("</html>\n")
    return True


@pytest.mark.parametrize("source", [REPORT, RECORDS], ids=["report", "records"])
def test_version_1_still_reads(source):
    report = load_report(source)
    (rank,), (node,), (function,) = report["ranks"], report["nodes"], report["functions"]
    assert (report["command"], report["peak_rss"], node["pss"]) == (["sim.py"], 86806528, 78039040)
    assert (rank["status"], rank["uss"], rank["gpu_reserved"]) == ("finished", 72572928, None)
    assert rank["fullest"]["owners"]["imports"] == {"bytes": 18812928, "basis": "measured"}
    assert [(phase["name"], phase["change"]) for phase in rank["phases"]] == [("filling", 67530752)]
    assert function["lines"][1]["change"]["max"] == 67366912
    for shown in outputs.as_text(report), outputs.as_html(report):
        assert "with a peak of 82.8 MiB" in shown and "bytes of 67,108,864" in shown


@pytest.mark.parametrize("source", [REPORT, RECORDS], ids=["report", "records"])
def test_a_later_version_is_refused_whatever_else_it_changes(tmp_path, source):
    later = {"format": "petsctorch memory report", "kind": "start", "seconds": 0, "version": 2}
    with pytest.raises(ValueError, match="format version 2; this petsctorch reads 1"):
        loaded(tmp_path, source, json.dumps(later))


def test_keys_that_a_later_release_adds_are_passed_over(tmp_path):
    report = json.loads(REPORT.read_text()) | {"new": 1}
    report["ranks"][0]["fullest"]["owners"]["hypre"] = {"bytes": 2**24, "basis": "measured"}
    assert show_or_refuse(tmp_path, REPORT, json.dumps(report))


def test_records_that_passed_through_windows_read_the_same(tmp_path):
    content = f"{JOURNAL}\n".replace("\n", "\r\n").encode("utf-8-sig")
    assert loaded(tmp_path, RECORDS, content) == load_report(RECORDS)


def test_a_damaged_record_is_noted_and_a_cut_one_is_not(tmp_path):
    report = loaded(tmp_path, RECORDS, JOURNAL.replace('{"kind": "end"', "\0\0\0")[:-9])
    assert report["notes"] == ["1 damaged record(s) in rank-0.jsonl were left out"]


@pytest.mark.parametrize(
    ("source", "old", "new", "cause"),
    [
        (REPORT, '"uss": 72572928', '"uss": "69 MiB"', r'ranks\[0\].uss cannot be "69 MiB"'),
        (REPORT, '"timeline"', '"times"', r"ranks\[0\].timeline is missing"),
        (REPORT, '"peak_rss": 86806528, "worst', '"peak_rss": 8, "worst', "not the ranks' highest"),
        (RECORDS, '"size": 1', '"size": 9999999', "those of 1 of 9,999,999 ranks"),
        (RECORDS, '"line": 5', '"line": 2147483647', "cannot reach from line 4"),
    ],
)
def test_damage_is_named(tmp_path, source, old, new, cause):
    text = JOURNAL if source is RECORDS else REPORT.read_text()
    with pytest.raises(ValueError, match=cause):
        loaded(tmp_path, source, text.replace(old, new))


def test_a_report_over_the_limit_is_refused(tmp_path):
    with open(shutil.copy(REPORT, tmp_path), "r+b") as file:
        file.truncate(2**31)
    with memory_capped(), pytest.raises(ValueError, match="over 1 GiB"):
        load_report(tmp_path / REPORT.name)


@pytest.mark.parametrize("source", [REPORT, RECORDS], ids=["report", "records"])
def test_an_altered_file_is_shown_or_refused_in_one_line(tmp_path, source):
    content = JOURNAL.encode() if source is RECORDS else REPORT.read_bytes()
    assert {show_or_refuse(tmp_path, source, altered) for altered in damaged(content, 400)} == {
        True,
        False,
    }
