"""One file adds a kind of simulator, and no other module tests the kind."""

import os
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from tests.conftest import ROOT
from tests.support import interpolation_kind
from vitalfew import InputError
from vitalfew.simulators import kinds
from vitalfew.simulators.registry import list_simulator_kinds

INTERPOLATION_ENTRY = 'kind = "interpolation"\noptions = { table = "map.csv" }'


@pytest.fixture
def example_kind(tmp_path, monkeypatch):
    """Add the manual's example to the `kinds` package, in this process and in its workers."""
    directory = tmp_path / "kinds"
    directory.mkdir()
    shutil.copy(interpolation_kind.__file__, directory / "interpolation.py")
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(directory)])
    startup_code = f"import {kinds.__name__} as kinds; kinds.__path__.append({str(directory)!r})"
    (tmp_path / "sitecustomize.py").write_text(startup_code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    yield
    sys.modules.pop(f"{kinds.__name__}.interpolation", None)


def write_linear_table(path, slope):
    table = pd.DataFrame(np.random.default_rng(0).random((20, 3)), columns=["x1", "x2", "x3"])
    table.assign(y=slope * table["x1"] + table["x2"]).to_csv(path, index=False)


def test_new_kind_is_screened_cached_and_fingerprinted(example_kind, study):
    write_linear_table(study.directory / "map.csv", slope=2)
    run = study.write_study(entry=INTERPOLATION_ENTRY).run()
    np.testing.assert_allclose(run.result.scores["y"], [0.8, 0.2, 0], atol=0.01)
    assert list(run.selection.frozen) == ["x3"]
    assert study.run().summary()["calls"]["new"] == 0

    write_linear_table(study.directory / "map.csv", slope=0.5)
    run = study.run()
    assert run.summary()["calls"]["reused"] == 0
    np.testing.assert_allclose(run.result.scores["y"], [0.2, 0.8, 0], atol=0.01)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            'kind = "interpolatoin"',
            "blackbox.kind: Unknown kind 'interpolatoin'. Did you mean 'interpolation'",
        ),
        ('kind = "interpolation"', "blackbox.options: table: this is required"),
        ('kind = "interpolation"\noptions = { tabel = "map.csv" }', "Did you mean 'table'"),
        (INTERPOLATION_ENTRY, "blackbox.options.table: nothing matches 'map.csv'"),
        ('kind = "function"', "give the key python"),
        ('python = "model.py:f"\noptions = { table = "map.csv" }', "options go with kind"),
    ],
)
def test_invalid_kind_or_options_are_rejected(example_kind, study, entry, message):
    with pytest.raises(InputError, match=re.escape(message)):
        study.write_study(entry=entry).run()


def test_registry_lists_built_in_kinds():
    assert {"command", "dakota", "external", "fmu", "function"} <= set(list_simulator_kinds())


def test_kind_keys_are_tested_only_by_schema_and_adapters():
    paths = [path for name in ("src", "flows", "tasks") for path in (ROOT / name).rglob("*.py")]
    pattern = re.compile(r"(if|not|and|or) \(?[\w.]*\b(spec|blackbox)\.(python|command|dakota|fmu)\b")
    assert [
        path.name for path in paths if path.parent.name != "kinds" and pattern.search(path.read_text("utf-8"))
    ] == []
