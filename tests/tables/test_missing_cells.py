"""Cells with no value: inactive ones, missing ones, and text that only looks missing."""

import numpy as np
import optuna
import pandas as pd
import pytest
from scipy.stats import qmc

import vitalfew
from tests.support.table_scoring import approx_shares, assess_table, parametrize_interface, score_table
from vitalfew.tables import read
from vitalfew.tables.inactive import find_inactive_cells


def build_uniform_table(names, rows=80, seed=0):
    return pd.DataFrame(qmc.LatinHypercube(len(names), rng=seed).random(rows), columns=names)


def shuffle_levels(values, rows=80, seed=1):
    return np.random.default_rng(seed).permutation(np.resize(np.array(values, object), rows))


def build_trials(rows=80):
    table = build_uniform_table(["lr", "momentum", "dropout"], rows)
    table["optimizer"] = shuffle_levels(["sgd"] * 3 + ["adam"] * 2, rows)
    table["y"] = table.lr + np.where(table.optimizer == "adam", 2, (table.momentum - 0.5) / 2)
    return table.assign(momentum=table.momentum.where(table.optimizer == "sgd"))


# The optimizer's total variance is p(1 - p) times the mean square of its step.
TRIAL_VARIANCES = {"lr": 1 / 12, "momentum": 0.6 / 48, "dropout": 0, "optimizer": 0.24 * (4 + 1 / 48)}


@parametrize_interface
def test_rows_with_inactive_cells_are_kept(study, interface):
    result = score_table(study, interface, build_trials(), "y")
    assert (result.rows, result.scores) == (80, approx_shares(**TRIAL_VARIANCES))
    assert result.scores["momentum"] == pytest.approx(0.012, abs=0.005)
    assert "momentum is inactive where optimizer is adam (32 rows)" in result.messages
    assert result.frozen == ["dropout"]


def test_switch_without_main_effect_is_kept():
    table = build_uniform_table(["a", "gain"]).assign(mode=shuffle_levels(["off", "idle", "idle", "on"]))
    y = table.a + (table["mode"] == "on") * (4 * table.gain - 2)
    result = assess_table(table.assign(gain=table.gain.where(table["mode"] == "on")), y)
    assert result.scores == approx_shares(a=1 / 12, gain=4 / 3 / 4, mode=4 / 3 * 3 / 16)
    assert result.rows == 80 and not result.frozen


@parametrize_interface
def test_numeric_input_switches_by_level(study, interface):
    table = build_uniform_table(["w1", "w2", "w3"], 90).assign(
        layers=shuffle_levels([1, 2, 3], 90).astype(int)
    )
    table = table.assign(w2=table.w2.where(table.layers > 1), w3=table.w3.where(table.layers > 2))
    result = score_table(study, interface, table.assign(y=table.w1 + (3 * table.w3 - 1.5).fillna(0)), "y")
    assert (result.rows, result.scores) == (
        90,
        approx_shares(w1=1 / 12, w2=0, w3=0.75 / 3, layers=0.75 * 2 / 9),
    )


def test_nested_joint_and_threshold_conditions_are_detected():
    table = build_uniform_table(["load", "x"], 120).assign(
        optimizer=shuffle_levels(["sgd", "adam"], 120),
        schedule=shuffle_levels(["flat", "step", "cosine"], 120, 2),
    )
    sgd, step = table.optimizer == "sgd", table.schedule == "step"
    table["nesterov"] = pd.Series(shuffle_levels(["yes", "no"], 120, 3)).where(sgd)
    active = {
        "nested": table.nesterov == "yes",
        "both": sgd & step,
        "either": sgd | step,
        "heavy": table.load > 0.7,
    }
    table = table.assign(**{name: table.x.where(rows) for name, rows in active.items()})
    inactive_rows = {
        name: condition.rows.tolist() for name, condition in find_inactive_cells(dict(table.items())).items()
    }
    assert inactive_rows == {name: (~rows).tolist() for name, rows in (active | {"nesterov": sgd}).items()}


@pytest.mark.parametrize("blank", ["", "NA", "-"])
@parametrize_interface
def test_text_column_may_be_inactive(study, interface, blank):
    table = build_uniform_table(["a"]).assign(
        engine=shuffle_levels(["piston", "jet"]), fuel=shuffle_levels(["petrol", "diesel"], seed=2)
    )
    piston = table.engine == "piston"
    table["y"] = table.a + piston * np.where(table.fuel == "diesel", 0.5, -0.5)
    result = score_table(study, interface, table.assign(fuel=table.fuel.where(piston, blank)), "y")
    assert (result.rows, result.scores) == (80, approx_shares(a=1 / 12, engine=1 / 16, fuel=1 / 8))


@parametrize_interface
def test_missing_cells_stay_missing_beside_inactive_ones(study, interface):
    table = build_trials()
    lost = table.index[table.optimizer == "sgd"][:2]
    table.loc[lost, "momentum"] = table.loc[70, "lr"] = np.nan
    result = score_table(study, interface, table, "y")
    assert (result.rows, result.scores) == (77, approx_shares(**TRIAL_VARIANCES))
    assert f"where momentum has no usable value: row {lost[0] + 2} and {lost[1] + 2}" in result.messages


def test_randomly_missing_cells_are_not_inactive():
    false_positive_count = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        rows = int(rng.choice([20, 60, 200]))
        table = build_uniform_table(["a", "b"], rows, seed).assign(
            few=rng.choice(["p", "q"], rows), many=rng.integers(0, 12, rows)
        )
        table["a"] = table.a.mask(rng.random(rows) < rng.choice([0.03, 0.2, 0.6]))
        false_positive_count += bool(find_inactive_cells(dict(table.items())))
    assert false_positive_count <= 2


def test_row_order_and_duplicates_change_nothing():
    table = build_trials(40)
    shuffled = pd.concat([table, table[:10]]).sample(frac=1, random_state=0)
    first, second = (vitalfew.score(rows.drop(columns="y"), rows.y) for rows in (table, table[::-1]))
    pd.testing.assert_frame_equal(first.scores, second.scores)
    assert vitalfew.score(shuffled.drop(columns="y"), shuffled.y).rows == 40


def test_study_stores_inactive_cells_as_empty(study):
    table = build_trials()
    study.write("runs.csv", table.to_csv(index=False))
    goal = '[optimize]\nmaximize = "y"\n[selection]\nfreeze_at = "best"\ntolerance = 0.1'
    study.write("study.toml", f'[table]\npath = "runs.csv"\noutputs = "y"\n{goal}')
    run = study.run()
    assert 0 <= run.selection.frozen["momentum"] <= 1
    assert run.table("evaluations")["momentum"].isna().sum() == 32


@pytest.fixture(scope="module")
def optuna_trials():
    def compute_objective(trial):
        trial.set_user_attr("seconds", trial.number % 7)
        if trial.number % 20 == 3:
            raise ValueError("out of memory")
        loss = trial.suggest_float("lr", 0, 1) + (trial.suggest_categorical("norm", [None, "batch"]) is None)
        if trial.suggest_categorical("optimizer", ["sgd", "adam"]) == "sgd":
            loss += 2 * trial.suggest_float("momentum", 0, 1) - 1
        if trial.number % 10 == 5:
            trial.report(loss + 9, 0)
            raise optuna.TrialPruned
        return loss

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(compute_objective, 200, catch=ValueError)
    study.ask()
    return study.trials_dataframe()


@pytest.mark.parametrize("interface", ["command", "study", "frame", "optuna's frame"])
def test_optuna_table_is_scored(study, optuna_trials, interface):
    if interface == "optuna's frame":
        result = assess_table(optuna_trials.drop(columns="value"), optuna_trials["value"])
    else:
        result = score_table(study, interface, optuna_trials.to_csv(), "value")
    assert result.scores == approx_shares(
        params_lr=1 / 12, params_norm=1 / 4, params_optimizer=1 / 12, params_momentum=1 / 6
    )
    assert result.rows - result.failed == 170
    assert "31 rows as failed, where state says FAIL, PRUNED and RUNNING" in result.messages


def test_optuna_none_among_numbers_is_choice():
    table = build_uniform_table(["params_lr"], 60).assign(
        params_depth=shuffle_levels([np.nan, 5, 10], 60).astype(float)
    )
    result = assess_table(table.assign(state="COMPLETE"), table.params_lr + table.params_depth.isna())
    assert (result.rows, result.scores) == (60, approx_shares(params_lr=1 / 12, params_depth=2 / 9))


@pytest.mark.parametrize("word", ["NA", "None", "N/A", "null"])
@parametrize_interface
@pytest.mark.thorough(quick_cases=4)
def test_missing_marker_is_category_in_text_column(study, interface, word):
    table = build_uniform_table(["a", "b"], 60).assign(intake=shuffle_levels([word, "turbo", "super"], 60))
    result = score_table(
        study, interface, table.assign(y=table.a + table.b + 2 * (table.intake == word)), "y"
    )
    assert (result.rows, result.scores) == (60, approx_shares(a=1 / 12, b=1 / 12, intake=8 / 9))


def test_none_is_third_category_beside_booleans(study):
    table = vitalfew.read_table(study.write("t.csv", "a,b,y\nTrue,TRUE,1\nNone,NA,2\nFalse,FALSE,3\n"))
    assert table["a"].tolist() == ["True", "None", "False"]
    assert table["b"].tolist() == [True, pd.NA, False]


def test_nan_markers_are_missing_in_text_column(study, monkeypatch):
    monkeypatch.setattr(read, "BLOCK_CELLS", 1)
    # A whole block of NA comes before the first other word.
    cells = ["NA"] * 250 + ["turbo", "", "nan", "#N/A"]
    table = vitalfew.read_table(
        study.write("t.csv", "w,n,y\n" + "".join(f"{cell},NA,1\n" for cell in cells) + "super,2,3")
    )
    assert table["w"].fillna("?").tolist() == [*cells[:251], "?", "?", "?", "super"]
    assert table["n"].count() == 1


def test_na_is_missing_where_choices_are_declared(study):
    table = build_uniform_table(["a"], 30).assign(
        metal=["NA", *shuffle_levels(["steel", "alu"], 29)], error=["NA"] * 28 + ["mesh"] * 2
    )
    study.write("runs.csv", table.assign(y=table.a).to_csv(index=False))
    study.write(
        "study.toml",
        '[table]\npath = "runs.csv"\noutputs = "y"\nfailed_when = "error != \'\'"\n'
        '[variables]\nmetal = { choices = ["steel", "alu"] }',
    )
    result = study.run().result
    assert (list(result.scores.index), result.rows, result.failed) == (["a", "metal"], 29, 2)
