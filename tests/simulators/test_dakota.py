"""Dakota analysis drivers. Expected files and readings are those of Dakota 6.16, which runs if found."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support.evaluation import evaluate_points
from vitalfew import InputError
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.simulators.kinds.dakota import ParametersFile, parse_results
from vitalfew.simulators.output_parsing import MissingOutputError
from vitalfew.study.schema import Study

OUTPUTS = {"f": OutputSpec(), "g": OutputSpec(), "h": OutputSpec(size=2)}
DRIVER = """#!/bin/sh
# As in Dakota's examples: fill a template, run the simulator beside this script, and pick its results.
awk 'NR == FNR { value[$2] = $1; next } { print value[$1] }' $1 model.template > model.in
simulator < model.in > model.txt
if grep -q diverged model.txt; then echo "Fail: diverged" > $2; else cp model.txt $DAKOTA_RESULTS_FILE; fi
"""
SIMULATOR = """#!/usr/bin/awk -f
{ x[NR] = $1 }
END { if (x[3] > 0.9) print "diverged"; else printf "%.12g\\n%.12g\\n", 2 * x[1] + x[2], x[3] }
"""


def test_parameters_file_matches_dakota_exactly():
    variables = {
        "x1": (0, 2),
        "a_very_long_descriptor_name": (-1, 1),
        "n": {"range": (0, 5), "integer": True},
        "metal": ["alu", "steel"],
    }
    study = Study(name="s", variables=variables, blackbox={"dakota": ["d"]}, outputs=OUTPUTS)
    text = ParametersFile(study).render_point(dict(zip(variables, [1.5, -2.5e-7, 3, "alu"], strict=True)))
    assert text == (ROOT / "tests/data/dakota-parameters.in").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "1 f\n2 g\n3 h_1\n4 h_2\n",
        "1 2 3 4",
        "1 f\r\n2 failure_load\r\n\t3\n4",
        "1 fail 2 3 4",
        # Dakota takes the first by position, cuts the second's exponents, and refuses the others.
        "2 g\n1 f\n3 h_1\n4 h_2",
        "0.1D+01 0.2d1 3 4",
        "1 2 3 4\n[ 1 2 ]\n[[ 1 2 3 4 ]]",
        "9 other\n1 f\n2 g\n3 h_1\n4 h_2",
    ],
)
def test_parse_results_reads_valid_formats(text):
    values = {name: output.value for name, output in parse_results(text, OUTPUTS).items()}
    assert values == {"f": [1], "g": [2], "h": [3, 4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FAIL", "wrote 'FAIL'"),
        ("\n failed to converge\n1 2 3 4", "failed to converge"),
        ("", "0 values for 4"),
        ("1 2 3", "3 values for 4"),
        ("1 2 3 4 5", "5 values for 4"),
        ("f 1 g 2 3 4", "'f'"),
        ("1 2,5 3 4 5", "'2,5'"),
        ("2 g\n1\n3\n4", "has g where"),
    ],
)
def test_parse_results_rejects_invalid_formats(text, message):
    with pytest.raises(MissingOutputError, match=message):
        parse_results(text, OUTPUTS)


@pytest.fixture
def driver_study(study):
    study.write("driver.sh", DRIVER).chmod(0o755)
    study.write("simulator", SIMULATOR).chmod(0o755)
    study.write("model.template", "x1\nx2\nx3\n")
    return study.write_study(
        "budget = 40",
        entry='dakota = ["./driver.sh"]',
        blackbox="workers = 2",
        rest="[outputs]\ny = {}\nz = {}",
    )


def test_driver_is_screened_and_its_files_are_fingerprinted(driver_study):
    driver_study.write("results.out", "7\n7\n"), driver_study.write("model.txt", "7\n7\n")
    run = driver_study.run()
    assert run.result.scores["y"].tolist() == pytest.approx([0.8, 0.2, 0], abs=0.02)
    table = run.table("evaluations")
    assert table["y"].isna().equals(table["x3"] > 0.9) and "Fail: diverged" in table["_error"].max()
    driver_study.write("results.out", "8\n8\n")
    assert driver_study.run().calls["new"] == 0
    driver_study.write("model.template", "x2\nx1\nx3\n")
    assert driver_study.run().result.scores["y"].tolist() == pytest.approx([0.2, 0.8, 0], abs=0.02)


def test_python_driver_gets_modules_arrays_and_fields(study):
    study.write("helper.py", "def read(path):\n    return {b: a for a, b in map(str.split, open(path))}\n")
    study.write(
        "driver.py",
        """
        import sys, helper
        given = helper.read(sys.argv[1])
        assert given["functions"] == "2" and "ASV_2:u_2" in given
        print(given["k_1"], int(given["on"]) + float(given["k_2"]), file=open(sys.argv[2], "w"))
        """,
    )
    variables = "k = { range = [0, 1], size = 2, nominal = [0.25, 0.5] }\non = { choices = [true, false] }"
    study.write_study(
        "", variables, entry=f'dakota = ["{sys.executable}", "driver.py"]', rest="[outputs]\nu = { size = 2 }"
    )
    with study.run().reduced_problem(minimize="u[0]") as problem:
        assert problem.outputs([0.25, 0.5, 0]) == {"u[0]": 0.25, "u[1]": 1.5}


@pytest.mark.parametrize(
    ("driver", "script"),
    [
        (["./driver"], 'awk -f model.awk "$1" > "$2"; exit 1'),
        (["driver"], 'mkdir work; cp simulator model.awk "$1" work; cd work; mv simulator s; s > "../$2"'),
        (
            ["./driver", "--output={RESULTS}", "{PARAMETERS}"],
            '[ "$3 $4" = "$2 ${1#*=}" ] && awk -f model.awk "$2" > "${1#*=}"',
        ),
        (["sh", "-c", "./driver {RESULTS}"], '[ $# = 1 ] && awk -f model.awk params.in > "$1"'),
    ],
    ids=["exit code 1", "working directory on PATH", "file names in arguments", "verbatim"],
)
def test_driver_without_shebang_runs_as_in_dakota(study, driver, script):
    study.write("driver", script).chmod(0o755)
    study.write("simulator", "awk -f model.awk params.in").chmod(0o755)
    study.write("model.awk", '$2 == "x1" { print 2 * $1 }')
    study.write_study(entry=f"dakota = {driver}", rest="[outputs]\ny = {}")
    assert evaluate_points(study, x1=[0.25], x2=[0], x3=[0])["y"].tolist() == [0.5]
    if shutil.which("dakota"):
        variables = "continuous_design 1 descriptors 'x1' initial_point 0.25"
        assert "5.0000000000e-01 y" in run_dakota(study, variables, " ".join(f'"{word}"' for word in driver))


def test_exit_code_255_fails_a_driver_and_exit_codes_overrides_that(study):
    study.write("driver.sh", """echo 1 > $2; exit $(awk '$2 == "code" { print $1 }' $1)""")

    def get_statuses(settings):
        variables, entry = "code = { values = [0, 1, 254, 255] }", 'dakota = ["sh", "driver.sh"]'
        study.write_study("", variables, settings, "[outputs]\ny = {}", entry)
        return evaluate_points(study, code=[0, 1, 254, 255])["_status"].tolist()

    assert get_statuses("") == ["ok", "ok", "ok", "error"]
    assert get_statuses("exit_codes = [0]") == ["ok", "error", "error", "error"]


@pytest.mark.skipif(not shutil.which("dakota"), reason="needs dakota")
def test_documented_variable_order_gives_dakotas_parameters_file(study):
    study.write("driver", 'cp "$1" saved.in; echo 1 > "$2"').chmod(0o755)
    declarations = """active all
        continuous_state 1 descriptors 'state' initial_state 6
        continuous_interval_uncertain 1 descriptors 'epistemic' lower_bounds 4 upper_bounds 6
        normal_uncertain 1 descriptors 'aleatory' means 4 std_deviations 1
        discrete_design_set real 1 descriptors 'real' elements 3.5 string 1 descriptors 'string' elements 'a'
        discrete_design_range 1 descriptors 'integer' initial_point 2
        continuous_design 1 descriptors 'continuous' initial_point 1"""
    run_dakota(study, declarations, "./driver")
    point = {"continuous": 1.0, "integer": 2, "string": "a", "real": 3.5}
    point |= {"aleatory": 4.0, "epistemic": 5.0, "state": 6.0}
    discrete = {name: {"choices": [point[name]]} for name in ("integer", "string", "real")}
    variables = dict.fromkeys(point, (0, 9)) | discrete
    definition = Study(name="s", variables=variables, blackbox={"dakota": ["d"]}, outputs={"y": {}})
    assert ParametersFile(definition).render_point(point) == (study.directory / "saved.in").read_text()


def run_dakota(study, variables, driver):
    """Dakota's standard output for one evaluation at the initial point."""
    steps = "1 " * variables.count("descriptors")
    study.write(
        "study.in",
        f"""
        method centered_parameter_study steps_per_variable 0 step_vector {steps}
        variables {variables}
        interface fork analysis_drivers '{driver}' parameters_file 'params.in' results_file 'results.out'
        responses response_functions 1 descriptors 'y' no_gradients no_hessians
        """,
    )
    return subprocess.run(["dakota", "study.in"], check=True, capture_output=True, text=True).stdout


def test_name_with_space_is_rejected_before_any_call(driver_study):
    driver_study.edit_file("study.toml", "z = {}", '"top speed" = {}')
    with pytest.raises(InputError, match="'top speed'"):
        driver_study.run()


@pytest.mark.skipif(not shutil.which("dakota"), reason="needs dakota")
def test_dakota_gets_the_same_results_from_the_same_driver(driver_study):
    table = driver_study.run().table("evaluations")
    points = " ".join(map(repr, table[["x1", "x2", "x3"]].to_numpy().ravel().tolist()))
    driver_study.write(
        "study.in",
        f"""
        environment tabular_data output_precision 12
        method list_parameter_study list_of_points {points}
        variables continuous_design 3 descriptors 'x1' 'x2' 'x3'
        interface fork analysis_drivers './driver.sh' failure_capture recover -1 -1
        responses response_functions 2 descriptors 'y' 'z' no_gradients no_hessians
        """,
    )
    subprocess.run(["dakota", "study.in"], check=True, capture_output=True)
    dakota_rows = [
        line.split()[-2:]
        for line in (driver_study.directory / "dakota_tabular.dat").read_text().splitlines()[1:]
    ]
    expected = table[["y", "z"]].fillna(-1).to_numpy().ravel()
    assert [float(cell) for row in dakota_rows for cell in row] == pytest.approx(expected, rel=1e-10)
