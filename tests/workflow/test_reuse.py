"""Calls outlive the study that they were made for: stored ones, tables of earlier runs, and a rig's own."""

import json

import numpy as np
import pandas as pd
import pytest

NAMES = [f"x{i}" for i in range(1, 7)]
SIX_VARIABLES = "\n".join(f"{name} = {{ range = [0, 1] }}" for name in NAMES)
FORMULA = "4 * x1**2 + 3 * x2 + 2 * x3 + x4"


def compute_exact_scores(upper_bound=1.0, extra_variances=()):
    variances = np.array([16 * upper_bound**4 * 4 / 45, 9 / 12, 4 / 12, 1 / 12, 0, 0, *extra_variances])
    return variances / variances.sum()


def get_scores(run):
    return run.result.scores["y"].to_numpy()


@pytest.fixture
def six_variable_study(study):
    return study.write_model(f"return {FORMULA}", ", ".join(NAMES)).write_study("budget = 60", SIX_VARIABLES)


def set_upper_bound(study, upper_bound):
    study.edit_file("study.toml", "x1 = { range = [0, 1]", f"x1 = {{ range = [0, {upper_bound}]")


def test_narrowed_range_costs_under_45_percent_and_reports_cost_first(six_variable_study):
    first = six_variable_study.run()
    set_upper_bound(six_variable_study, 0.75)
    cost = json.loads(six_variable_study.run_command("check", six_variable_study.path, "--json")[1])["cost"]
    assert (
        cost["stored"] >= 40
        and f"{cost['stored'] + 1} reused"
        in six_variable_study.run_command("check", six_variable_study.path)[1]
    )
    run = six_variable_study.run()
    assert run.calls["new"] <= min(27, cost["new"] + cost["confirmation"])
    assert (
        get_scores(run) == pytest.approx(compute_exact_scores(0.75), abs=0.005)
        and run.table("evaluations")["x1"].max() <= 0.75
    )
    assert six_variable_study.capsys.readouterr().err.startswith(
        "Calls: "
    ) and six_variable_study.distinct_call_count == len(six_variable_study.calls)
    assert all(six_variable_study.run_command("verify", stored_run.id)[0] == 0 for stored_run in (first, run))


@pytest.mark.parametrize("technique", ["auto", "ridge"])
@pytest.mark.thorough
def test_widened_range_samples_added_interval(six_variable_study, technique):
    six_variable_study.write_study(f'budget = 60\ntechnique = "{technique}"', SIX_VARIABLES).run()
    set_upper_bound(six_variable_study, 2)
    run = six_variable_study.run()
    fresh = run.table("evaluations")["x1"][-20:]
    assert 20 <= run.calls["new"] <= 42 and (fresh > 1).mean() > 0.9
    assert get_scores(run) == pytest.approx(compute_exact_scores(2), abs=0.02)


@pytest.mark.thorough
def test_new_seed_reuses_calls_and_unchanged_study_keeps_its_rows(six_variable_study):
    six_variable_study.run()
    six_variable_study.write_study("budget = 60\nseed = 7", SIX_VARIABLES)
    second = six_variable_study.run()
    assert second.calls["new"] <= 9 and second.calls["reused"] >= 54
    six_variable_study.write_study("budget = 150\nseed = 8", SIX_VARIABLES).run()
    for key in (six_variable_study.store / "keys").iterdir():
        key.unlink()
    again = six_variable_study.write_study("budget = 60\nseed = 7", SIX_VARIABLES).run()
    assert again.calls["new"] == 0 and again.table("evaluations").equals(second.table("evaluations"))


@pytest.mark.parametrize("technique", ["auto", "hsic"])
@pytest.mark.thorough
def test_clustered_calls_neither_replace_design_nor_bias_scores(six_variable_study, technique):
    with six_variable_study.write_study("budget = 20", SIX_VARIABLES).run().reduced_problem() as problem:
        for step in np.random.default_rng(0).normal(0, 0.01, (150, len(problem.names))):
            problem(0.9 + step)
    study = f'budget = 100\nseed = 5\ntechnique = "{technique}"'
    run, alone = (
        six_variable_study.write_study(study, SIX_VARIABLES).run(),
        six_variable_study.run(store=six_variable_study.directory / "empty"),
    )
    assert run.calls["new"] >= 65
    # All but the first screening's replicate.
    assert run.calls["reused"] >= 169
    assert get_scores(run) == pytest.approx(get_scores(alone), abs=0.005 if technique == "auto" else 0.12)


def test_newly_fixed_variable_reuses_only_calls_at_its_value(six_variable_study):
    six_variable_study.edit_file("study.toml", "x4 = { range = [0, 1]", "x4 = { values = [0, 1]")
    rows = six_variable_study.run().table("evaluations")
    six_variable_study.edit_file("study.toml", "values = [0, 1]", "range = [1, 1]")
    run = six_variable_study.run()
    assert run.calls["reused"] >= (rows["x4"] == 1).sum() and set(run.table("evaluations")["x4"]) == {1}


@pytest.mark.parametrize("takes", ["keywords", "vector"])
@pytest.mark.parametrize("nominal", [0.25, 0.75])
@pytest.mark.thorough
def test_newly_added_variable_reuses_calls_at_its_nominal_value(six_variable_study, takes, nominal):
    def write_study(names, variables, x7):
        unpack = f"{', '.join(names)} = x\n" * (takes == "vector")
        six_variable_study.write_model(
            f"{unpack}return {FORMULA} + 3 * {x7}", "x" if unpack else ", ".join(names)
        )
        return six_variable_study.write_study("budget = 60", variables, f'version = "1"\ntakes = "{takes}"')

    write_study(NAMES, SIX_VARIABLES, "0.25").run()
    run = write_study(
        [*NAMES, "x7"], f"{SIX_VARIABLES}\nx7 = {{ range = [0, 1], nominal = {nominal} }}", "x7"
    ).run()
    assert get_scores(run) == pytest.approx(compute_exact_scores(extra_variances=[9 / 12]), abs=0.005)
    assert six_variable_study.run_command("verify", run.id)[0] == 0
    if nominal == 0.25:
        assert run.calls["reused"] >= 54 and run.calls["new"] <= 45
        six_variable_study.edit_file(
            "study.toml", "range = [0, 1], nominal = 0.25", "range = [0, 0.9], nominal = 0.5"
        )
        assert get_scores(six_variable_study.run()) == pytest.approx(
            compute_exact_scores(extra_variances=[0.81 * 9 / 12]), abs=0.005
        )
    else:
        assert run.calls["reused"] == 0


def write_earlier_runs(study, count=120, change=lambda y: y, style="%.17g", upper_bound=1.0):
    table = pd.DataFrame(np.random.default_rng(3).random((count, 6)) * upper_bound, columns=NAMES)
    table.assign(y=change(table.eval(FORMULA)), operator="night shift").to_csv(
        study.directory / "last month.csv", index=False, float_format=style
    )
    return study.write_study("budget = 60", SIX_VARIABLES, 'earlier = ["last month.csv"]')


@pytest.mark.parametrize("style", ["%.17g", "%.3g", "%.2f"])
@pytest.mark.thorough
def test_imported_rows_count_after_three_validation_calls(six_variable_study, style):
    cost = json.loads(
        write_earlier_runs(six_variable_study, style=style).run_command(
            "check", six_variable_study.path, "--json"
        )[1]
    )["cost"]
    run = six_variable_study.run()
    assert (cost["earlier"], run.calls["earlier"]) == (120, 120) and run.calls["new"] <= cost["new"] + 6 <= 15
    assert (
        get_scores(run) == pytest.approx(compute_exact_scores(), abs=0.01)
        and six_variable_study.run().calls["new"] == 0
    )
    (six_variable_study.directory / "last month.csv").unlink()
    assert six_variable_study.run_command("verify", run.id)[0] == 0
    assert "no file" in six_variable_study.run_command("run", six_variable_study.path)[2]
    assert six_variable_study.write_study("budget = 60", SIX_VARIABLES).run().calls["new"] > 40


@pytest.mark.parametrize("change", [lambda y: y * 1.02, lambda y: y + 0.05, lambda y: y[::-1].to_numpy()])
@pytest.mark.thorough
def test_import_that_contradicts_simulator_is_rejected_by_name(six_variable_study, change):
    write_earlier_runs(six_variable_study, change=change, style="%.4g")
    for _ in range(2):
        with pytest.raises(
            ValueError, match=r"last month\.csv does not hold runs of this black box: row \d+ has y"
        ):
            six_variable_study.run()
        assert len(six_variable_study.calls) <= 6
    assert write_earlier_runs(six_variable_study).run().calls["earlier"] == 120


@pytest.mark.parametrize(("offset", "accepted"), [(0, True), (3, False)])
def test_import_validation_tolerates_noise(six_variable_study, offset, accepted):
    noise = "random.Random(len(open('calls.log').readlines())).gauss(0, 0.1)"
    six_variable_study.write_model(f"return {FORMULA} + {noise}", ", ".join(NAMES), before="import random")
    write_earlier_runs(
        six_variable_study, change=lambda y: y + offset + np.random.default_rng(1).normal(0, 0.1, len(y))
    )
    if accepted:
        assert get_scores(six_variable_study.run()) == pytest.approx(compute_exact_scores(), abs=0.02)
    else:
        with pytest.raises(ValueError, match="last month"):
            six_variable_study.run()


def test_import_drops_rows_outside_ranges_and_names_missing_column(six_variable_study):
    write_earlier_runs(six_variable_study, upper_bound=1.1)
    table = pd.read_csv(six_variable_study.directory / "last month.csv")
    inside = int((table[NAMES] <= 1).all(axis=1).sum())
    assert (
        six_variable_study.run().calls["earlier"] == inside
        and f"{120 - inside} rows" in six_variable_study.capsys.readouterr().err
    )
    table.drop(columns="x2").to_csv(six_variable_study.directory / "last month.csv")
    with pytest.raises(ValueError, match=r"last month\.csv has no column for x2"):
        six_variable_study.run()


def test_import_accepts_rounded_mixture_fractions(study):
    table = pd.DataFrame(np.random.default_rng(0).dirichlet([1] * 3, 50), columns=NAMES[:3])
    table.assign(y=table.eval("2 * x1 + x2")).to_csv(
        study.directory / "old.csv", index=False, float_format="%.3f"
    )
    run = study.write_study('require = ["x1 + x2 + x3 == 1"]', blackbox='earlier = "old.csv"').run()
    assert run.calls["earlier"] == 50


@pytest.fixture
def external_study(study):
    return study.write_study("budget = 60", SIX_VARIABLES, entry="external = true", rest="[outputs]\ny = {}")


def export_pending(external_study):
    (external_study.directory / "points.csv").unlink(missing_ok=True)
    assert external_study.run_command("pending", external_study.path, "--to", "points.csv")[0] == 0
    return pd.read_csv("points.csv") if (external_study.directory / "points.csv").exists() else pd.DataFrame()


def submit_sheet(external_study, sheet):
    sheet.assign(y=sheet.eval(FORMULA)).to_csv("results.csv", index=False)
    status, out, error = external_study.run_command("submit", external_study.path, "results.csv", "--json")
    assert status == 0, error
    return json.loads(out)


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("setting_error", ["missed", "coarse"])
@pytest.mark.thorough
def test_submit_stores_actual_settings(external_study, ids, setting_error):
    rng, used = np.random.default_rng(0), []
    while len(sheet := export_pending(external_study)):
        sheet[NAMES] = (
            sheet[NAMES] + (setting_error == "missed") * rng.uniform(-0.02, 0.02, (len(sheet), 6))
        ).round(2)
        used.append(sheet)
        sheet = sheet if ids else sheet.drop(columns="call id")
        assert submit_sheet(external_study, sheet)["saved"] == len(sheet) and submit_sheet(
            external_study, sheet
        )["unchanged"] == len(sheet)
    run = external_study.run()
    assert len(used) == 2 and run.table("evaluations")[NAMES].equals(used[0][NAMES])
    assert (
        get_scores(run) == pytest.approx(compute_exact_scores(), abs=0.005)
        and run.selection.keep == NAMES[:4]
    )
    assert external_study.run_command("verify", run.id)[0] == 0


@pytest.mark.parametrize("is_exported_first", [True, False])
@pytest.mark.thorough
def test_unsolicited_rows_count_and_reduce_pending_points(external_study, is_exported_first):
    first = export_pending(external_study) if is_exported_first else None
    unsolicited = pd.DataFrame(np.random.default_rng(0).random((30, 6)), columns=NAMES)
    summary = submit_sheet(external_study, pd.concat([unsolicited, unsolicited[:1].assign(x1=3.0)]))
    assert summary["unasked"] == 31 and "outside" in summary["warnings"][0]
    assert 24 <= len(export_pending(external_study)) <= 28
    if is_exported_first:
        submit_sheet(external_study, first)
    while len(sheet := export_pending(external_study)):
        submit_sheet(external_study, sheet)
    run = external_study.run()
    assert get_scores(run) == pytest.approx(compute_exact_scores(), abs=0.005) and run.result.rows >= (
        83 if is_exported_first else 53
    )
