"""Calls made elsewhere, whose points and results travel through spreadsheets."""

import pandas as pd
import pytest

from tests.conftest import UNIT_VARIABLES
from vitalfew import InputError


@pytest.fixture
def external_study(study):
    return study.write_study(entry="external = true", rest="[outputs]\ny = {}")


def export_pending(external_study, name):
    assert external_study.run_command("pending", "study.toml", "--to", name)[0] == 0
    sheet = pd.read_parquet(name) if name.endswith("parquet") else pd.read_csv(name)
    return sheet.assign(y=2 * sheet["x1"] + sheet["x2"])


def submit_sheet(external_study, sheet, *flags, **csv_options):
    sheet.to_csv("results.csv", index=False, **csv_options)
    return external_study.run_command("submit", "study.toml", "results.csv", *flags)


@pytest.mark.parametrize("with_ids", [True, False])
def test_submit_accepts_partial_shuffled_and_rounded_results(external_study, with_ids):
    with pytest.raises(InputError, match="Waiting for 36 calls"):
        external_study.run()
    sheet = export_pending(external_study, "design.csv").sample(frac=1, random_state=0)
    sheet = sheet if with_ids else sheet.drop(columns="call id")
    assert (
        "Saved 20 results"
        in submit_sheet(external_study, sheet[:20], sep=";", decimal=",", float_format="%.4f")[1]
    )
    assert len(export_pending(external_study, "rest.parquet")) == 16
    assert "Already stored: 20" in submit_sheet(external_study, sheet, float_format="%.4f")[1]
    confirming = export_pending(external_study, "confirm.csv")
    assert "Saved 4 results" in "".join(
        submit_sheet(external_study, confirming[sheet.columns], float_format="%.4f")[1:]
    )
    run = external_study.run()
    assert run.result.scores["y"].tolist() == pytest.approx([0.8, 0.2, 0], abs=0.01)
    assert run.selection.frozen == {"x3": 0.5} and run.calls["reused"] == 40
    assert "No call is pending" in external_study.run_command("pending", "study.toml")[2]


def test_submit_keeps_empty_row_pending_and_stores_marked_row_as_failed(external_study):
    sheet = export_pending(external_study, "design.csv").astype({"y": object, "call failed": object})
    sheet.loc[0, "y"], sheet.loc[1, "y"], sheet.loc[2, "call failed"], sheet.loc[3, "y"] = (
        "",
        "diverged",
        "x",
        "NaN",
    )
    assert "Saved 35 results, 3 of them failed" in submit_sheet(external_study, sheet)[1]
    assert export_pending(external_study, "rest.csv")["call id"].tolist() == [sheet["call id"][0]]


def test_submit_rejects_whole_file_on_mismatched_row(external_study):
    sheet = export_pending(external_study, "design.csv")
    status, _, error = submit_sheet(
        external_study, sheet.assign(x1=sheet["x1"].mask(sheet.index == 9, 0.123456))
    )
    assert status == 2 and "row 11: x1 = 0.123456" in error
    assert len(export_pending(external_study, "again.csv")) == 36
    submit_sheet(external_study, sheet)
    assert "--replace" in submit_sheet(external_study, sheet.assign(y=1))[2]
    assert "Saved 36" in submit_sheet(external_study, sheet.assign(y=sheet["x3"]), "--replace")[1]


def test_pending_does_not_overwrite_existing_file(external_study):
    export_pending(external_study, "design.csv")
    assert external_study.run_command("pending", "study.toml", "--to", "design.csv")[0] == 2


def test_names_and_choices_stay_text_in_a_spreadsheet(external_study):
    external_study.write_study(
        variables=UNIT_VARIABLES + "\n'=1+1' = { choices = ['@a', '-b'] }",
        entry="external = true",
        rest="[outputs]\ny = {}",
    )
    sheet = export_pending(external_study, "design.csv")
    assert set(sheet["'=1+1"]) == {"'@a", "'-b"}
    assert "Saved 36 results, 0" in submit_sheet(external_study, sheet)[1]
