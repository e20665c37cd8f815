"""The manual's code runs, and its links lead somewhere."""

import re

import pytest
from support.build import IS_COMPLEX
from support.launch import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    )


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    forked = page.name != "README.md"  # A reader's first program does its own imports.
    finished = python(code_of(page), cwd=tmp_path, check=not IS_COMPLEX, forked=forked)
    if finished.returncode:  # The pages use real doubles, so a refusal must name the scalars.
        last = finished.stderr.splitlines()[-1]
        assert "complex128" in last or "real scalars, not torch.complex128" in finished.stderr
    else:
        assert "Traceback" not in finished.stderr


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+|(?=#))#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / (name or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
