"""Reports and records of each version, as they were written, re-saved and damaged."""

import json
import shutil

import pytest
from support.damage import damaged, memory_capped
from support.launch import ROOT

from petsctorch.memory import comparison, mprof_files, outputs
from petsctorch.memory.saved import load_report

REPORT = ROOT / "tests" / "samples" / "memory-report-1.json"
RECORDS = ROOT / "tests" / "samples" / "memory-records-1"
REPORT_2, RECORDS_2 = REPORT.with_stem("memory-report-2"), RECORDS.with_name("memory-records-2")
JOURNAL = (RECORDS / "rank-0.jsonl").read_text()


def loaded(folder, source, content):
    """Load `content` in the place of the sample report, or of the sample's journal."""
    path = folder / ("rank-0.jsonl" if source.is_dir() else "report.json")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with memory_capped():
        return load_report(folder if source.is_dir() else path)


def show_or_refuse(folder, source, content):
    """Return whether it was shown, in every form, rather than refused in one line."""
    try:
        report = loaded(folder, source, content)
    except ValueError as error:
        assert str(error).startswith(str(folder)) and "\n" not in str(error)
        return False
    comparison.comparison_section(report, report)
    for rank in filter(lambda rank: rank["timeline"], report["ranks"]):
        mprof_files.as_text(rank, report["command"])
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


def test_a_report_of_version_1_loses_nothing_and_is_saved_as_version_2(tmp_path):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(part, new[key]) for key, part in old.items())
        return (
            all(map(within, old, new)) and len(old) <= len(new) if type(old) is list else old == new
        )

    report = load_report(REPORT)
    assert within(json.loads(REPORT.read_text()) | {"version": 2}, report)
    assert report["ranks"][0]["steady_growth"] is None
    assert "format 1, which does not show steady growth" in outputs.as_text(report)
    assert loaded(tmp_path, REPORT, outputs.as_json(report)) == report
    assert load_report(RECORDS)["notes"] == report["notes"]
    rows = {row["figure"]: row for row in comparison.compare_reports(report, load_report(REPORT_2))}
    assert rows["steady growth per second"]["before"] is None


@pytest.mark.parametrize("source", [REPORT_2, RECORDS_2], ids=["report", "records"])
def test_version_2_still_reads(source):
    report = load_report(source)
    (rank,), (node,) = report["ranks"], report["nodes"]
    growth = rank["steady_growth"]
    assert growth["rate"] == pytest.approx(85614028, rel=0.02)
    assert (growth["lines"][0]["line"], report["notes"]) == (7, [])
    assert (growth["phases"][0]["name"], growth["objects"][0]["count"]) == ("stepping", 37)
    assert node["seconds_until_full"] == pytest.approx(294.6, rel=0.02)
    for shown in outputs.as_text(report), outputs.as_html(report):
        assert "most of all at sim.py:7" in shown and "would be full 5 min later" in shown


@pytest.mark.parametrize("source", [REPORT, RECORDS], ids=["report", "records"])
def test_a_later_version_is_refused_whatever_else_it_changes(tmp_path, source):
    later = {"format": "petsctorch memory report", "kind": "start", "seconds": 0, "version": 3}
    with pytest.raises(ValueError, match="format version 3; this petsctorch reads 1 to 2"):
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
    assert report["notes"][0] == "1 damaged record(s) in rank-0.jsonl were left out"
    misspelt = loaded(tmp_path, RECORDS, JOURNAL.replace('"kind": "end"', '"kind": "End"'))
    assert misspelt["notes"] == report["notes"]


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


@pytest.mark.parametrize("source", [REPORT, RECORDS, REPORT_2, RECORDS_2], ids=lambda p: p.name)
def test_an_altered_file_is_shown_or_refused_in_one_line(tmp_path, source):
    content = (source / "rank-0.jsonl" if source.is_dir() else source).read_bytes()
    outcomes = {show_or_refuse(tmp_path, source, altered) for altered in damaged(content, 120)}
    assert outcomes == {True, False}
