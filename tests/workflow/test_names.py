"""Names and values that a study, a function or an optimizer may give, and those that are refused."""

import pandas as pd
import pytest

from tests.conftest import UNIT_VARIABLES
from vitalfew import InputError, RunError
from vitalfew.evaluation.revalidation import ROUTINE_CHECK_COUNT

BASE_SCORES = pytest.approx([0.8, 0.2, 0], abs=0.01)


@pytest.mark.parametrize("body", ["return {'z': x[:, 0] + 1j, 'w': x[:, 1]}", "return {'z': list(x * 1j)}"])
def test_complex_matrix_result_is_rejected_by_name(study, body):
    study.write_model(body, "x").write_study(blackbox="takes = 'matrix'")
    for _ in range(2):
        with pytest.raises(InputError, match=r"output z .* complex"):
            study.run()
    assert len(study.calls) == 1


@pytest.mark.parametrize("body", ["return {'z': x1 + 1j}", "return {'z': [x1, 1j], 'w': x2}"])
def test_complex_scalar_result_is_rejected_by_name(study, body):
    with pytest.raises((InputError, RunError), match="z: the complex"):
        study.write_model(body).run()


def test_masked_results_are_missing(study):
    study.write_model("return numpy.ma.masked_where(x[:, 2] > 0.9, x @ [2, 1, 0])", "x", "import numpy")
    table = study.write_study(blackbox="takes = 'matrix'").run().table("evaluations")
    assert table["y"].isna().any() and table["y"].isna().equals(table["x3"] > 0.9)


def test_transposed_matrix_result_is_rejected(study):
    study.write_model("return [x[:, 0], x[:, 1]]", "x")
    with pytest.raises(InputError, match="one row a point"):
        study.write_study(blackbox="takes = 'matrix'", rest="[outputs]\na = {}\nb = {}").run()


def test_output_named_like_variable_is_rejected_until_renamed(study):
    study.write_model("return {'x1': 2 * x1 + x2, 'x2': x2, 'other': x1}")
    with pytest.raises(InputError, match="returns x1, a name that a variable has"):
        study.run()
    run = study.write_study(rest="[outputs]\nresult = { key = 'x1' }").run()
    assert run.result.scores["result"].tolist() == BASE_SCORES and run.calls["reused"] == 1


def test_single_element_vector_can_be_indexed(study):
    study.write_model("return {'cost': x1, 'margin': [x1 + x2 - 1.2]}")
    rest = """
        [outputs]
        twice = { expression = '2 * margin[0]' }
        [selection]
        outputs = ['margin[0]']
        [optimize]
        minimize = 'cost'
        constraints = ['margin[0] >= 0']
        budget = 15
    """
    run = study.write_study(rest=rest).run("optimize")
    assert "x2" in run.selection.keep and run.best["objective"] == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    ("objective", "message"),
    [("v[2]", r"Unknown name 'v\[2\]'"), ("s[1]", r"Unknown name 's\[1\]'"), ("v", "v is a vector")],
)
def test_unknown_element_is_rejected_at_first_evaluation(study, objective, message):
    study.write_model("return {'s': x1, 'v': [x1, x2]}").write_study(
        rest=f"[optimize]\nminimize = '{objective}'"
    )
    with pytest.raises(InputError, match=message):
        study.run("optimize")
    assert len(study.calls) == 1 and study.run_command("check", "study.toml")[0] == 2


@pytest.mark.parametrize("name", ["lambda", "in", "µ", "self"])
@pytest.mark.thorough
def test_expression_accepts_keyword_as_variable_name(study, name):
    study.write_model("return x[0]", "x")
    variables = f"'{name}' = {{ range = [0, 1] }}\nc = {{ choices = ['lambda', 'mu'] }}"
    rest = f"[outputs]\nz = {{ expression = \"y + {name} * (c == 'lambda')\" }}"
    table = study.write_study("", variables, "takes = 'vector'", rest).run().table("evaluations")
    assert table["z"].tolist() == pytest.approx((table[name] * (1 + (table["c"] == "lambda"))).tolist())


def test_variables_may_share_names_with_bookkeeping_headers(study):
    variables = UNIT_VARIABLES.replace("x1", "'call id'").replace("x2", "'call failed'")
    study.write_study(variables=variables, entry="external = true", rest="[outputs]\ny = {}")
    for name in ("design.csv", "confirm.csv"):
        study.run_command("pending", "study.toml", "--to", name)
        sheet = pd.read_csv(name)
        sheet.assign(y=2 * sheet["call id"] + sheet["call failed"]).to_csv(name, index=False)
        assert study.run_command("submit", "study.toml", name)[0] == 0
    assert study.run().result.scores["y"].tolist() == BASE_SCORES


def test_reduced_problem_rejects_points_out_of_bounds(study):
    with study.run().reduced_problem() as problem:
        assert problem([1 + 1e-15, -1e-17]) == 2
        for x, message in [
            ([1.001, 0.5], r"x1 = 1.001 is outside its bounds \[0, 1\]"),
            ({"x1": 0.5, "x2": -3}, "x2 = -3.0 is outside"),
            ({"x1": 0.5}, "Give a value for x2"),
            ({"x1": 0.5, "x2": 0.5, "x3": 0.9}, "x3 is fixed at 0.5"),
        ]:
            with pytest.raises(InputError, match=message):
                problem(x)
    assert len(study.calls) == 41 + ROUTINE_CHECK_COUNT


def test_diff_shows_changed_range(study):
    before, after = (
        study.run(),
        study.write_study(variables=UNIT_VARIABLES.replace("[0, 1]", "[0, 2.5]", 1)).run(),
    )
    status, out, _ = study.run_command("diff", before.id, after.id)
    assert status == 0 and "variables.x1.range" in out and "2.5" in out
