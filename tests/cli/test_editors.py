"""Completion in a real shell, and the study file's schema."""

import json
import subprocess
import tomllib

import pytest
from jsonschema import Draft202012Validator

from tests.conftest import ROOT
from tests.test_docs import PAGES, extract_code_blocks


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pred", "predict"),
        ("score --outputs-p", "--outputs-path"),
        ("run stu", "study.toml"),
        ("export --as sa", "salib"),
    ],
)
def test_bash_completes(study, typed, offered):
    study.write("complete.sh", study.run_command("completion", "bash")[1])
    script = f"""
        . complete.sh; COMP_WORDS=(vitalfew {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p vitalfew | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [offered]


@pytest.fixture
def validator(study):
    schema = json.loads(study.run_command("schema")[1])
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_schema_accepts_every_example_and_snippet(validator):
    texts = [path.read_text("utf-8") for path in ROOT.glob("configs/*/*.toml")]
    texts += [block for page in PAGES for block in extract_code_blocks(page, "toml")]
    assert len(texts) > 20
    assert not [error.message for text in texts for error in validator.iter_errors(tomllib.loads(text))]


@pytest.mark.parametrize(
    "text",
    [
        "budgett = 3",
        "budget = 0",
        "variables.a.rnage = [0, 1]",
        "blackbox.takes = 'list'",
        "optimize.match.V = true",
    ],
)
def test_schema_rejects_invalid_study(validator, text):
    assert not validator.is_valid(tomllib.loads(text))
