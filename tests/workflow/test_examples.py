"""The bundled examples, and the commands that a newcomer types first."""

import json

import numpy as np
import pytest
from scipy.stats import sobol_indices, uniform

from tests.conftest import needs_program
from vitalfew.configs.wing.model import wing_weight


def test_wing_scores_match_large_sample(study):
    run = study.copy_example("wing").run()
    space = run.context.space

    def compute_weights(x):
        return np.array([wing_weight(*point)["weight"] for point in x.T])

    distributions = [uniform(variable.bounds[0], np.ptp(variable.bounds)) for variable in space]
    reference = sobol_indices(func=compute_weights, n=2**13, dists=distributions, rng=0).total_order
    assert run.calls["new"] <= 100 and run.selection.verdict == "reduce"
    assert run.result.scores["weight"].to_numpy() == pytest.approx(reference / reference.sum(), abs=0.01)


@pytest.mark.thorough
def test_airfoil_lift_is_dominated_by_alpha(study):
    pytest.importorskip("neuralfoil")
    run = study.copy_example("airfoil").run()
    assert list(run.result.scores) == ["CL", "CD", "CM"] and run.result.scores.at["alpha", "CL"] > 0.7
    assert len(run.selection.keep) >= 19


@needs_program("ccx")
@pytest.mark.parametrize("form", ["study.toml", "rules.toml"])
@pytest.mark.thorough
def test_boom_evaluates_only_feasible_tubes(study, form):
    study.copy_example("boom").path = study.directory / form
    run = study.run()
    calls = run.context.collect_evaluations()
    assert (
        run.calls["failed"] == 0 and calls.eval("ro1 - ri1 >= 0.002 and abs(f1 + f2 + f3 - 1) < 1e-12").all()
    )
    assert run.result.scores["deflection"].idxmax() in ("ro1", "ro2", "metal", "stay")
    assert run.result.scores.at["load", "mass"] < 0.01


def test_ignition_variables_name_their_reactions(study):
    gas = pytest.importorskip("cantera").Solution("gri30.yaml")
    document = json.loads(study.copy_example("ignition").run_command("check", study.path, "--json")[1])
    assert document["ok"] and len(document["point"]) == 325
    assert all(
        equation in name for equation, name in zip(gas.reaction_equations(), document["point"], strict=True)
    )


def test_init_copies_every_example_without_overwriting(study):
    for name in json.loads(study.run_command("init", "--list", "--json")[1]):
        assert study.run_command("init", name)[0] == 0 and (study.directory / name / "study.toml").is_file()
    assert "at most 500 calls" in study.run_command("check", "compressor")[1]
    study.write("wing/model.py", "edited")
    status, _, error = study.run_command("init", "wing")
    assert (
        status == 2 and "overwrite" in error and (study.directory / "wing/model.py").read_text() == "edited"
    )
    assert "Did you mean 'wing'" in study.run_command("init", "wign")[2]


def test_score_prints_verdict_and_stores_nothing(study):
    x = np.random.default_rng(0).random((60, 3))
    np.savetxt("runs.dat", np.column_stack([x, 2 * x[:, 0] + x[:, 1]]))
    status, out, _ = study.run_command("score", "runs.dat", "--outputs", "c4", "--json")
    document, variances = json.loads(out), np.array([4, 1, 0]) * x.var(axis=0)
    assert list(document["scores"]["c4"].values()) == pytest.approx(variances / variances.sum(), abs=0.01)
    assert (status, document["verdict"], document["keep"]) == (
        0,
        "reduce",
        ["c1", "c2"],
    ) and not study.store.exists()
    assert study.run_command("score", "runs.dat", "--outputs", "c4")[1].startswith("Reduce: keep 2 of 3")
    status, _, error = study.run_command("score", "runs.dat", "--outputs", "c4", "--technique", "sobol")
    assert status == 2 and "kraskov" in error
