"""Public functions and classes have real types and NumPy-style docstrings, whose examples run."""

import doctest
import inspect
import pathlib
import re

import numpy
import pytest

import vitalfew
from vitalfew.selection.verdict import Selection

FUNCTIONS = [vitalfew.sample, vitalfew.score, vitalfew.assess, vitalfew.read_table, vitalfew.load]
CLASSES = [
    vitalfew.Result,
    vitalfew.Design,
    vitalfew.Assessment,
    Selection,
    vitalfew.Optimizer,
    vitalfew.Prediction,
    vitalfew.Regressor,
    vitalfew.Result.predict,
]


@pytest.mark.parametrize("public", FUNCTIONS + CLASSES, ids=lambda item: item.__name__)
def test_docstring_example_runs(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"vitalfew": vitalfew, "numpy": numpy, "pathlib": pathlib}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda item: item.__name__)
def test_every_parameter_is_documented_and_typed(function):
    section = re.search(r"Parameters\n-+\n(.*)\nReturns\n", inspect.getdoc(function), re.DOTALL)[1]
    entries = re.findall(r"^\S[^:\n]*", section, re.MULTILINE)
    signature = inspect.signature(function)
    assert set(re.findall(r"\w+", " ".join(entries))) == set(signature.parameters)
    assert "Any" not in inspect.getsource(function).partition('"""')[0]
