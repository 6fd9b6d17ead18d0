"""Only a table's factors are inputs, and neither results nor bookkeeping can freeze a real factor."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import vitalfew
from tests.support.table_scoring import approx_shares, assess_table, parametrize_interface, score_table
from vitalfew.sensitivity.arguments import preprocess_table
from vitalfew.tables.load import load_table
from vitalfew.tables.spec import TableSpec

FACTORS = ["A", "B", "C", "D"]
RNG = np.random.default_rng(0)
DESIGNS = {
    "L27": np.array([(*row, sum(row) % 3) for row in product(range(3), repeat=3)]) - 1.0,
    "replicated": np.tile(list(product((-1.0, 1.0), repeat=4)), (2, 1)),
    "hypercube": 2 * qmc.LatinHypercube(4, rng=0).random(40) - 1,
    "random": RNG.uniform(-1, 1, (120, 4)),
    "large": RNG.uniform(-1, 1, (1500, 4)),
}


def make_experiment(design, noise_std=0.1):
    """A, B and C act, and D does not."""
    coded = DESIGNS[design]
    noise = np.random.default_rng(1).normal(0, noise_std, len(coded))
    output = 20 + coded @ [1.5, 1.2, 0.6, 0] + 0.3 * coded[:, 0] * coded[:, 1] + noise
    return pd.DataFrame(coded * [5, 1, 10, 2] + [50, 3, 100, 7], columns=FACTORS), pd.Series(output, name="Y")


def compute_saved_columns(factors, output):
    """What a program saves from a linear regression."""
    design = np.c_[np.ones(len(factors)), factors]
    hat_matrix = design @ np.linalg.pinv(design)
    fitted, leverage = hat_matrix @ output.to_numpy(), hat_matrix.diagonal()
    sigma = np.sqrt(np.square(output - fitted).sum() / (len(design) - design.shape[1]))
    error = sigma * np.sqrt(leverage)
    return {
        "fitted": fitted,
        "residual": output - fitted,
        "studentized": (output - fitted) / (sigma * np.sqrt(1 - leverage)),
        "error": error.round(9),
        "lower": fitted - 2 * error,
    }


def make_results(kind, factors, output):
    if kind == "signal to noise":
        return [20 * np.log10(output), output]
    if kind == "second response":
        noise = np.random.default_rng(2).normal(1, 0.02, len(output))
        return [np.exp(0.3 * output) * noise]
    saved = compute_saved_columns(factors, output)
    if kind == "rounded fit":
        return [saved["fitted"].round(2), saved["residual"].round(2)]
    return list(saved.values())


def add_unnamed_columns(factors, columns):
    """Under names that say nothing, and before the factors."""
    return pd.concat([pd.DataFrame({f"列{i}": column for i, column in enumerate(columns)}), factors], axis=1)


def get_input_names(study, table, output="Y", **keys):
    """The inputs that vary, which must be the same from a file and from a DataFrame."""
    study.write("runs.csv", table.to_csv(index=False))
    inputs = load_table(TableSpec(path="runs.csv", outputs=output, **keys), study.directory).inputs
    names = [name for name in inputs if inputs[name].nunique() > 1]
    if not keys:
        prepared, _ = preprocess_table(table.drop(columns=output), table[output], {}, 0, factors_only=True)
        assert prepared.varying.names == names
    return names


@pytest.mark.parametrize("kind", ["signal to noise", "second response", "rounded fit", "regression"])
@pytest.mark.parametrize("design", DESIGNS)
def test_results_are_left_out_whatever_their_names(study, design, kind):
    factors, output = make_experiment(design)
    table = add_unnamed_columns(factors, make_results(kind, factors, output)).assign(Y=output)
    assert get_input_names(study, table.sample(frac=1, random_state=0)) == FACTORS


@parametrize_interface
def test_signal_to_noise_ratios_are_not_scored(study, interface):
    factors, output = make_experiment("L27")
    result = score_table(
        study, interface, factors.assign(Y=output, 信噪比=20 * np.log10(output), Mittel=output), "Y"
    )
    assert result.scores == approx_shares(A=1.54, B=1.0, C=0.24, D=0)
    assert "信噪比 and Mittel" in result.messages and set(result.frozen) <= {"D"}


@pytest.mark.parametrize(
    "names",
    [
        ["SNRA1", "MEAN1", "STDE1"],
        ["FITS1", "RESI1", "COOK1"],
        [".fitted", ".se.fit", ".cooksd"],
        ["PRE_1", "ZRE_1", "SEP_1"],
        ["mean", "mean_se", "obs_ci_lower"],
        ["StdErr Pred Y", "Lower 95% Mean Y", "Cook's D Influence Y"],
    ],
)
def test_saved_columns_are_left_out_by_their_names(study, names):
    factors, output = make_experiment("L27")
    unrelated = np.random.default_rng(3).random((3, len(output)))
    assert (
        get_input_names(study, factors.assign(Y=output, **dict(zip(names, unrelated, strict=True))))
        == FACTORS
    )


@pytest.mark.parametrize(
    ("prefix", "output_name", "others"),
    [
        ("params.", "metrics.r2", ["metrics.seconds", "experiment_id", "tags.host"]),
        ("config/", "accuracy", ["loss", "training_iteration", "time_total_s"]),
        ("param_", "mean_test_score", ["mean_fit_time", "std_test_score", "split0_test_score"]),
    ],
)
def test_only_a_trackers_parameters_are_inputs(study, prefix, output_name, others):
    factors, output = make_experiment("L27")
    unrelated = dict(zip(others, np.random.default_rng(3).integers(3, size=(3, 27)), strict=True))
    # A parameter may be computed from others, or count the runs.
    factors = factors.assign(steps=np.hypot(factors.A, factors.C), seed=range(27))
    table = factors.add_prefix(prefix).assign(**{output_name: output}, **unrelated)
    assert get_input_names(study, table, output_name) == [prefix + name for name in factors]


def test_real_inputs_that_resemble_results_stay(study):
    factors, output = make_experiment("random")
    rng = np.random.default_rng(4)
    tables = [
        factors.assign(Y=np.exp(factors.B)),
        factors.assign(area=factors.A * factors.B, Y=output),
        factors.assign(filler=200 - factors.A - factors.C, Y=output),
        factors.assign(near=factors.A + rng.normal(0, 0.3, 120), Y=output),
        factors.rename(columns={"A": "param_1", "B": "mean1", "C": "RES_1", "D": "fit"}).assign(Y=output),
        pd.DataFrame(rng.dirichlet(np.ones(4), 120).round(3), columns=FACTORS).assign(Y=output),
    ]
    factors, output = make_experiment("replicated")
    humidity = rng.normal(50, 5, len(output))
    tables.append(factors.assign(humidity=humidity, Y=output + humidity))
    for table in tables:
        assert get_input_names(study, table) == list(table.drop(columns="Y"))


def test_result_is_scored_on_request_and_by_the_regressor(study):
    factors, output = make_experiment("L27")
    table = factors.assign(decibels=20 * np.log10(output))
    assert get_input_names(study, table.assign(Y=output), inputs=["*el*", "A"]) == ["decibels", "A"]
    result = vitalfew.score(table, output, groups={"decibels": ["decibels"]}, technique="ridge", std=False)
    assert result.scores["Y"].notna().all()
    assert preprocess_table(table, output, {}, 0)[0].space.names == list(table)


@pytest.mark.thorough(quick_cases=3)
@pytest.mark.parametrize("design", ["random", "hypercube", "L27"])
@pytest.mark.parametrize("kind", ["signal to noise", "second response", "regression"])
def test_result_among_the_inputs_freezes_no_real_factor(design, kind):
    factors, output = make_experiment(design)
    result = assess_table(np.column_stack([factors, *make_results(kind, factors, output)]), output)
    assert len(result.scores) > 4 and not {"x1", "x2", "x3"} & set(result.frozen)


def test_residual_of_a_fit_that_lacks_a_factor_does_not_freeze_it():
    factors, output = make_experiment("random", noise_std=0.3)
    studentized = compute_saved_columns(factors[["A", "B"]], output)["studentized"]
    assert "C" not in assess_table(factors.assign(u=studentized), output).frozen


def test_study_that_names_a_result_as_an_input_freezes_no_real_factor(study):
    factors, output = make_experiment("L27")
    study.write("runs.csv", factors.assign(SNRA1=20 * np.log10(output), Y=output).to_csv(index=False))
    study.write(
        "study.toml", "[table]\npath = 'runs.csv'\noutputs = 'Y'\ninputs = ['A', 'B', 'C', 'D', 'SNRA1']"
    )
    decisions = study.run().result_document["decisions"]
    assert [decisions[name]["decision"] for name in "ABC"].count("frozen") == 0
    assert "through SNRA1" in decisions["C"]["reason"]


def test_factor_that_alone_determines_the_output_freezes_the_others():
    factors, _ = make_experiment("random")
    assert assess_table(factors, np.exp(factors.B)).frozen == ["A", "C", "D"]


@pytest.mark.thorough(quick_cases=2)
@pytest.mark.parametrize(("seed", "std"), [(2, True), (3, False), (0, True), (1, False)])
def test_nothing_is_frozen_whose_interval_passes_the_tolerance(seed, std):
    # Noise hides which of two correlated inputs acts, so either may hold the score of both.
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 4))
    x[:, 1] = 0.8 * x[:, 0] + 0.6 * x[:, 1]
    y = 0.25 * x[:, 0] + x[:, 2] + rng.normal(0, 0.15, 60)
    upper_bounds = vitalfew.score(x, y).high["y"]
    frozen = vitalfew.assess(x, y, std=std, tolerance=0.02).selection.frozen
    assert frozen and (upper_bounds[list(frozen)] <= 0.02).all()


def make_response_surface(design):
    """Coded settings, point types and blocks, as Minitab lays them out."""
    if design == "factorial":
        corners = list(product((-1, 1), repeat=4))
        return np.array([*corners, *[(0,) * 4] * 3]), [1] * 16 + [0] * 3, [1] * 19
    if design == "composite":
        halves = [[row for row in product((-1, 1), repeat=4) if np.prod(row) == sign] for sign in (1, -1)]
        blocks = [*halves, [*2 * np.eye(4, dtype=int), *-2 * np.eye(4, dtype=int)]]
        point_types = [1] * 8 + [0] + [1] * 8 + [0] + [-1] * 8 + [0]
    else:
        pairings = [[(0, 1), (2, 3)], [(0, 3), (1, 2)], [(0, 2), (1, 3)]]
        signs, axes = list(product((-1, 1), repeat=2)), np.eye(4, dtype=int)
        blocks = [[a * axes[i] + b * axes[j] for i, j in pairs for a, b in signs] for pairs in pairings]
        point_types = ([2] * 8 + [0]) * 3
    return np.vstack([[*rows, (0,) * 4] for rows in blocks]), point_types, np.repeat([1, 2, 3], 9)


def make_worksheet(design, names):
    """Randomized within blocks, in run order."""
    coded, point_types, blocks = make_response_surface(design)
    rng = np.random.default_rng(5)
    order = np.lexsort([rng.random(len(coded)), blocks])
    columns = [np.arange(1, len(coded) + 1), np.argsort(order) + 1, point_types, blocks]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)))
    table[FACTORS] = coded * [25, 1, 10, 0.5] + [175, 3, 30, 2]
    table["Y"] = 10 + coded @ [2, 1, 0, 0] + 2 * np.equal(blocks, 2) + rng.normal(0, 0.05, len(coded))
    return table.iloc[order]


GERMAN = ["Standardfolge", "Durchlauf", "Punkttyp", "Blöcke"]


@pytest.mark.parametrize("edit", ["none", "shuffled", "run deleted", "gap", "last", "words"])
@pytest.mark.parametrize("design", ["Box-Behnken", "composite", "factorial"])
def test_run_order_and_point_type_are_recognized_by_their_values(study, design, edit):
    table = make_worksheet(design, GERMAN)
    edited = {
        "none": table,
        "shuffled": table.sample(frac=1, random_state=0),
        "run deleted": table.drop(index=3),
        "gap": table.assign(A=table.A.mask(table.index == 3)),
        "last": table[["Blöcke", *FACTORS, "Y", *GERMAN[:3]]],
        "words": table.assign(Punkttyp=table.Punkttyp.map({0: "Mitte", 1: "Ecke", 2: "Kante", -1: "Achse"})),
    }[edit]
    assert get_input_names(study, edited) == ["Blöcke"] * (design != "factorial") + FACTORS


@parametrize_interface
def test_worksheet_scores_alike_in_any_language(study, interface):
    english = score_table(
        study, interface, make_worksheet("Box-Behnken", ["StdOrder", "RunOrder", "PtType", "Blocks"]), "Y"
    )
    german = score_table(study, interface, make_worksheet("Box-Behnken", GERMAN), "Y")
    assert list(german.scores.values()) == pytest.approx(list(english.scores.values()))
    assert german.scores == approx_shares(Blöcke=8 / 9, A=16 / 9, B=4 / 9, C=0, D=0)
    assert german.frozen == english.frozen == ["C", "D"]


def test_whole_numbers_that_are_variables_stay(study):
    rng = np.random.default_rng(6)
    levels = pd.DataFrame({name: rng.permutation(24) + 1 for name in FACTORS})
    assert get_input_names(study, levels.assign(Y=levels.A + rng.random(24))) == FACTORS
    gears = pd.DataFrame({"metal": [0, 1] * 12, "oil": [0, 0, 1, 1] * 6, "teeth": levels.A})
    assert get_input_names(study, gears.assign(Y=gears.teeth + 3.0 * gears.oil)) == list(gears)
