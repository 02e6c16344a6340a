"""The manual's Python examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from gpukernel import cli

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    return [code for language, code in found if language in languages]


def commands(page):
    for code in blocks(page, "", "sh", "bash", "console"):
        for line in code.replace("\\\n", " ").splitlines():
            if line.removeprefix("$ ").startswith("gpukernel "):
                words = shlex.split(line.removeprefix("$ "), comments=True)[1:]
                end = next((k for k, word in enumerate(words) if word in ("<", ">", "|")), None)
                yield words[:end]


def pages(having):
    return pytest.mark.parametrize("page", [p for p in PAGES if having(p)], ids=lambda p: p.name)


@pages(lambda page: blocks(page, "python"))
def test_the_python_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)
    assert len(names) > 2


@pages(lambda page: list(commands(page)))
def test_the_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in commands(page):
        if "--help" not in words and not any(word.isupper() and len(word) > 3 for word in words):
            assert cli._parse(words).command == words[0]


@pages(lambda page: True)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#:\s]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
