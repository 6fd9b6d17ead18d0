"""A technique is one file, and no other file names it."""

import ast
import re
import sys
from typing import get_args

import numpy as np
import pytest

import vitalfew
from tests.conftest import ROOT
from vitalfew.sensitivity import techniques as package
from vitalfew.sensitivity.registry import get_technique, list_technique_names, list_techniques
from vitalfew.sensitivity.technique import ClassicCase
from vitalfew.sensitivity.technique_table import format_technique_table


@pytest.fixture
def pearson(tmp_path, monkeypatch):
    """The manual's example, as one more file of the package."""
    section = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Add a technique")[2]
    (tmp_path / "pearson.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], "utf-8")
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    yield
    sys.modules.pop(f"{package.__name__}.pearson", None)


def test_registry_finds_new_technique_module(pearson, study):
    x = np.random.default_rng(0).random((2000, 3))
    result = vitalfew.score(x, 2 * x[:, 0] + x[:, 1], technique="pearson")
    np.testing.assert_allclose(result.scores["y"], [0.8, 0.2, 0], atol=0.03)
    assert list(result.significant["y"]) == [True, True, False]
    assert "| `pearson` | Squared correlations |" in format_technique_table()
    with pytest.raises(vitalfew.InputError, match="'pearson'"):
        vitalfew.score(x, x[:, 0], technique="peerson")
    assert study.write_study('technique = "pearson"').run().result_document["technique"] == "pearson"


def test_registry_has_unique_names_default_and_classic_cases():
    assert [get_technique(name).name for name in list_technique_names()] == list_technique_names()
    assert sum(technique.is_default for technique in list_techniques()) == 1
    assert sorted(filter(None, (technique.classic_case for technique in list_techniques()))) == sorted(
        get_args(ClassicCase)
    )


def test_technique_names_appear_only_in_their_modules():
    # Also the name of a kind of surrogate, which smbfast offers as an option.
    allowed = {("smbfast", "gp")}
    mentions = set()
    for subpackage in ("sensitivity", "selection", "workflow", "api", "audit", "cli"):
        for path in (ROOT / "src/vitalfew" / subpackage).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [
                str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings
            ]
            words = set(re.findall(r"\w+", " ".join(texts))) - {path.stem}
            mentions |= {(path.stem, name) for name in words.intersection(list_technique_names())}
    assert mentions == allowed
