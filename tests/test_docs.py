"""The manual's snippets run and its links hold. A `py` block needs a cluster, and is only parsed."""

import ast
import re
import shlex
import shutil
import tomllib

import pytest

from tests.conftest import ROOT
from vitalfew.cli.parser import build_parser
from vitalfew.report.terminal import format_findings
from vitalfew.study.schema import Study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@parametrize_pages
def test_snippets_run(page, study):
    if any("wing/" in block for block in extract_code_blocks(page, "python")):
        shutil.copytree(ROOT / "configs/wing", "wing")
        study.path = study.directory / "wing/study.toml"
        assert study.run().selection.verdict == "reduce"
    names = {}
    for block in extract_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    for block in extract_code_blocks(page, "py"):
        ast.parse(block)
    for block in extract_code_blocks(page, "toml"):
        assert Study.from_mapping({"name": "snippet"} | tomllib.loads(block), page.name)
    for line in "".join(extract_code_blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "vitalfew":
            assert build_parser(words[0]).parse_args(words).command == words[0]


@parametrize_pages
def test_links_resolve_to_pages_and_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            }


def test_worked_study_output_matches_page(study):
    page = ROOT / "docs/worked-study.md"
    (study_text,) = extract_code_blocks(page, "toml")
    assert study_text in (study.copy_example("heatsink").path).read_text("utf-8")
    printed = study.run_command("check", ".")[1] + format_findings(study.run().summary())
    printed += study.run_command("predict", "height=45,speed=4")[1] + format_findings(
        study.run("optimize").summary()
    )

    def extract_numbers(text):
        return [float(number) for number in re.findall(r"\d+\.\d+", text)]

    # Other machines round otherwise, so a number need only be near one that is printed.
    for documented in extract_numbers("".join(extract_code_blocks(page, "text"))):
        assert any(
            documented == pytest.approx(number, rel=0.1, abs=0.002) for number in extract_numbers(printed)
        ), documented
    assert "keep 6 of 10 variables and freeze 4" in printed and "Best design: mass = 174.8" in printed
