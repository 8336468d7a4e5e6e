"""Run the manual's examples, compare their outputs, and check its links.

The fenced code blocks of a page run in order, in one temporary directory and one namespace:

- A block with `title="name"` is written to that file.
- A `python` block is executed.
- A `pycon` block is a doctest.
- In a `console` block, the stdout of each `$ forecomb ...` command must equal the lines after it.
"""

import doctest
import inspect
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

import forecomb
from forecomb.tables.options import get_option_fields

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
ALL_PAGES = [README, ROOT / "data" / "README.md", *MANUAL_PAGES]
CODE_BLOCK_PATTERN = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


class CodeBlock(NamedTuple):
    language: str
    file_name: str
    source: str


def get_relative_path(page):
    return page.relative_to(ROOT).as_posix()


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8"))]


def has_examples(page):
    return any(block.language in ("python", "pycon", "console") for block in read_code_blocks(page))


def check_doctest(source, namespace, page):
    test = doctest.DocTestParser().get_doctest(source, namespace, page.name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    report = []
    # By default, pandas truncates frames to the width of the terminal.
    with pd.option_context("display.width", 120, "display.max_columns", 20):
        results = runner.run(test, out=report.append, clear_globs=False)
    assert results.attempted
    assert not results.failed, "".join(report)
    namespace.update(test.globs)


def check_console_session(source):
    for entry in re.split(r"^\$ ", source, flags=re.MULTILINE)[1:]:
        command, _, expected_stdout = entry.partition("\n")
        arguments = [sys.executable, "-m", *shlex.split(command)]
        process = subprocess.run(arguments, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        assert process.stdout.split() == expected_stdout.split()


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    prose = CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in ALL_PAGES if has_examples(page)], ids=get_relative_path)
def test_examples_produce_the_documented_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in read_code_blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.source, "utf-8")
        elif block.language == "python":
            exec(compile(block.source, page.name, "exec"), namespace)
        elif block.language == "pycon":
            check_doctest(block.source, namespace, page)
        elif block.language == "console":
            check_console_session(block.source)


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_relative_path)
def test_relative_links_resolve(page):
    for target, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            assert anchor in list_anchors(target_path), f"{target}#{anchor}"


def test_readme_links_to_every_page():
    targets = {target for target, _ in RELATIVE_LINK_PATTERN.findall(README.read_text("utf-8"))}
    assert set(map(get_relative_path, MANUAL_PAGES)) <= targets


def test_api_reference_matches_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    expected = script["render_reference"]()
    assert script["PAGE_PATH"].read_text("utf-8") == expected, "Run python docs/make_reference.py"


@pytest.mark.parametrize("function_name", ["Combiner", "combine", "compare", "forecast"])
def test_every_table_option_is_an_explicit_keyword(function_name):
    options = get_option_fields("keys", "spelling") if function_name == "forecast" else get_option_fields()
    keywords = inspect.signature(getattr(forecomb, function_name)).parameters
    expected_missing = {"losses"} if function_name == "compare" else set()
    assert options.keys() - keywords.keys() == expected_missing
