"""Public tables as their authors saved them. They are not part of the project, so these tests may skip."""

import numpy as np
import pytest

from tests.conftest import ROOT
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.tables.load import load_table
from vitalfew.tables.salib import read_salib
from vitalfew.tables.space import infer_space
from vitalfew.tables.spec import TableSpec

DATA = ROOT / "../shared/data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public tables are not at hand")


def load_dataset(name, *outputs, **keys):
    table = load_table(TableSpec(path=name, outputs=outputs, **keys), DATA)
    space = infer_space(table.inputs, table.declared_specs)
    return preprocess_dataset(
        space, table.inputs, table.outputs, seed=100, is_observational=True, warnings=table.warnings
    )


def score_dataset(rows):
    return Scorer(rows, "auto", {}, std=True).score()


def join_warnings(rows):
    return " ".join(rows.warnings)


def test_building_energy_workbook_matches_csv():
    book, text = (
        load_dataset(name, "Y1", ignore=("Y2",))
        for name in ("ENB2012_data.xlsx", "ENB2012_decimal_comma.csv")
    )
    np.testing.assert_allclose(book.x, text.x, atol=1e-12)
    # The text file has two decimals.
    np.testing.assert_allclose(book.values, text.values, atol=0.0051)
    assert "X2, X3 and X4 are inseparable" in join_warnings(book)
    scores = score_dataset(book).scores["Y1"]
    assert scores["X6"] < 0.005 and scores["X7"] > 0.05


def test_concrete_duplicates_are_reported():
    book, text = (
        load_dataset(name, "concrete compressive strength")
        for name in ("Concrete_Data.xls", "Concrete_Data_semicolon.csv")
    )
    for dataset in (book, text):
        assert dataset.x.shape == (1005, 8) and "25 duplicate rows" in join_warnings(dataset)
    assert book.space.names[-1] == "Age (day)"


def test_yacht_is_read_with_and_without_header():
    bare, named = (
        load_dataset("yacht_hydrodynamics.data", "c7"),
        load_dataset("yacht_hydrodynamics_header.data", "Resid*"),
    )
    assert bare.x.shape[1] == 6 and named.space.names[5] == "Froude number"
    assert score_dataset(bare).scores["c7"]["c6"] > 0.9


def test_airfoil_dependence_is_reported():
    rows = load_dataset("airfoil_self_noise.dat", "Pressure")
    assert rows.x.shape == (1503, 5)
    assert any("Angle" in warning and "Displ" in warning for warning in rows.warnings)


@pytest.mark.parametrize("condition", [None, "response_fn_1 == -1"])
def test_dakota_failures_are_located(condition):
    rows = load_dataset("dakota_tabular.dat", "response_fn_1", "response_fn_15", failed_when=condition)
    assert rows.space.names == [f"x{i}" for i in range(1, 7)]
    assert np.isnan(rows.values).sum(axis=0).tolist() == [290, 290]
    assert {"x2", "x6"} <= {region.variable for region in rows.failure_regions["response_fn_1"]}


def test_dakota_vector_study_is_inseparable():
    result = score_dataset(load_dataset("dakota_vector_study.dat", "Qs_median"))
    assert "T and P are inseparable" in join_warnings(result)
    assert (result.low.to_numpy() < 0.01).all() and (result.high.to_numpy() > 0.99).all()


def test_power_plant_is_ranked():
    rows = load_dataset("ccpp_Folds5x2_pp.csv", "PE")
    assert len(rows.x) == 9568 - 41 and "41 duplicate rows" in join_warnings(rows)
    assert any("AT" in warning and "V" in warning for warning in rows.warnings)
    assert score_dataset(rows).scores["PE"].idxmax() == "AT"


def test_filtration_interactions_are_ranked():
    result = score_dataset(load_dataset("filtragem.csv", "filtragem"))
    assert "comb_trat, which holds labels" in join_warnings(result)
    assert result.scores["filtragem"].idxmin() == "pressao"
    strongest = result.interactions[:2]
    assert set(zip(strongest["first"], strongest["second"], strict=True)) == {
        ("temperatura", "concentracao"),
        ("temperatura", "agitacao"),
    }


def test_salib_parameter_files_are_read():
    assert read_salib(DATA / "salib_Sobol_G.txt") == {f"x{i}": {"range": [0, 1]} for i in range(1, 9)}
    assert read_salib(DATA / "salib_Ishigami.txt")["x3"]["range"] == pytest.approx([-np.pi, np.pi])
    groups = [spec["group"] for spec in read_salib(DATA / "salib_Ishigami_groups.txt").values()]
    assert groups == ["Group_1", "Group_2", "Group_2"]
