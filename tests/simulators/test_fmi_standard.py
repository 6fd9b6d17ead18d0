"""Time steps, value domains, arrays and errors, on FMI 2 and FMI 3 FMUs compiled from C."""

import json
from zipfile import ZipFile

import numpy as np
import pytest

from tests.conftest import needs_program
from tests.support.evaluation import evaluate_points
from tests.support.fmu_builder import build_fmu
from vitalfew import InputError, RunError
from vitalfew.store.journal import JournalRecord
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext

pytestmark = needs_program("gcc")

VARIABLES = "rate = { range = [0, 500] }\ngain = { range = [0, 2] }"
VARIABLE_STEP = 'canHandleVariableCommunicationStepSize="true"'
SINGLE_USE = 'canBeInstantiatedOnlyOncePerProcess="true"'


def write_study(study, settings="", outputs="first = {}", variables=VARIABLES, **fmu_options):
    build_fmu(study.directory / "lag.fmu", **fmu_options)
    study.write_study("budget = 20", variables, settings, f"[outputs]\n{outputs}", entry='fmu = "lag.fmu"')


def get_series(table, name):
    return table.filter(like=f"{name}[").to_numpy()[0]


@pytest.mark.parametrize(
    ("version", "capabilities", "step_size", "settings", "interval"),
    [
        (2, VARIABLE_STEP, 'stepSize="0.001"', "", 0.016),
        (3, 'fixedInternalStepSize="0.001"', "", "output_interval = 0.3", 0.3),
        (2, "", 'stepSize="0.001"', "output_interval = 0.005", 0.005),
    ],
)
def test_cosimulation_steps_at_the_declared_step(study, version, capabilities, step_size, settings, interval):
    fmu = {"version": version, "capabilities": capabilities, "experiment": f'stopTime="10" {step_size}'}
    write_study(study, settings, "first = {}\nsteps = {}", **fmu)
    # Explicit Euler is unstable from rate * step = 2 on.
    table = evaluate_points(study, rate=[450], gain=[1])
    step_counts = np.r_[np.arange(0, 10_000, round(interval * 1000)), 10_000]
    assert get_series(table, "steps").tolist() == step_counts.tolist()
    assert get_series(table, "first") == pytest.approx(1 - 0.55**step_counts)


def test_constant_step_is_interpolated_where_it_misses_an_output_time(study):
    write_study(
        study, "output_interval = 0.4", "first = {}\nsteps = {}", experiment='stopTime="1" stepSize="0.15"'
    )
    table = evaluate_points(study, rate=[1], gain=[1])
    expected = np.interp([0, 0.4, 0.8, 1], 0.15 * np.arange(8), 1 - 0.85 ** np.arange(8))
    assert get_series(table, "first") == pytest.approx(expected)
    assert get_series(table, "steps").tolist() == [0, 2, 5, 6]


@pytest.mark.parametrize(
    ("capabilities", "step_sizes"), [("", [0.1] * 10), (VARIABLE_STEP, [0.3, 0.3, 0.3, 0.1])]
)
def test_cosimulation_without_a_declared_step_ends_at_stop_time(study, capabilities, step_sizes):
    write_study(study, "output_interval = 0.3", capabilities=capabilities)
    series = get_series(evaluate_points(study, rate=[1], gain=[1]), "first")
    assert len(series) == 5 and series[-1] == pytest.approx(1 - np.prod(1 - np.array(step_sizes)))


@pytest.mark.parametrize(("version", "start_time"), [(2, 0), (3, -2)])
def test_model_exchange_ends_at_stop_time(study, version, start_time):
    experiment = f'startTime="{start_time}" stopTime="{start_time + 1}"'
    write_study(
        study, "output_interval = 0.3", version=version, interface="ModelExchange", experiment=experiment
    )
    series = get_series(evaluate_points(study, rate=[2], gain=[1]), "first")
    assert series == pytest.approx(1 - np.exp(-2 * np.array([0, 0.3, 0.6, 0.9, 1])), abs=1e-4)


def test_model_exchange_allows_many_solver_steps_between_outputs(study):
    variables = "rate = { range = [0, 1] }\nforcing = { range = [0, 500] }"
    write_study(study, "output_interval = 1", variables=variables, interface="ModelExchange")
    series = get_series(evaluate_points(study, rate=[0], forcing=[400]), "first")
    assert series == pytest.approx([0, np.sin(400)], abs=0.02)


@pytest.mark.parametrize(
    ("interface", "capabilities", "experiment", "settings", "times", "is_unchanged"),
    [
        ("CoSimulation", "", 'stopTime="1" stepSize="0.001"', "", [1, None], True),
        ("CoSimulation", "", 'stopTime="10"', "", [10, None], True),
        ("CoSimulation", "", 'stopTime="1" stepSize="0.1"', "output_interval = 0.05", [1, 0.05], True),
        ("CoSimulation", VARIABLE_STEP, 'stopTime="1"', "output_interval = 0.3", [1, 0.3], True),
        ("ModelExchange", "", 'stopTime="10" stepSize="0.001"', "", [10, None], True),
        ("ModelExchange", "", 'stopTime="0.9" stepSize="0.3"', "", [0.9, 0.3], True),
        ("CoSimulation", "", 'stopTime="10" stepSize="0.001"', "", [10, None], False),
        (
            "CoSimulation",
            VARIABLE_STEP,
            'stopTime="1" stepSize="0.1"',
            "output_interval = 0.5",
            [1, 0.5],
            False,
        ),
        ("CoSimulation", "", 'stopTime="1" stepSize="0.3"', "", [1, None], False),
        ("ModelExchange", "", 'stopTime="1"', "output_interval = 0.3", [1, 0.3], False),
    ],
)
def test_fingerprint_changes_only_if_step_differs_from_output_interval(
    study, interface, capabilities, experiment, settings, times, is_unchanged
):
    write_study(study, settings, interface=interface, capabilities=capabilities, experiment=experiment)
    parts = RunConfig(study.path).fingerprint["parts"]
    # The parts under which such calls are stored.
    assert parts["times"] == times
    assert (parts.keys() == {"entry point", "file lag.fmu", "times", "recorded variables"}) == is_unchanged


@pytest.mark.parametrize(
    ("version", "variable", "message"),
    [
        (2, "calculated = { range = [0, 1] }", "computes calculated .causality calculatedParameter"),
        (3, "calculated = { range = [0, 1] }", "computes calculated"),
        (3, "size = { range = [1, 4], integer = true }", "size is a structuralParameter"),
        (2, "rate = { range = [-1, 1] }", "reaches -1, .* numbers from 0 to inf"),
        (2, "rate = { distribution = { name = 'norm', loc = 1, scale = 1 } }", "reaches -2.09"),
        (3, "gain = { values = [1, 100.5] }", "reaches 100.5, .* to 100"),
        (3, "count = { range = [0, 300], integer = true }", "reaches 300, .* integers from 0 to 255"),
        (3, "count = { choices = [-1, 1] }", "reaches -1"),
        (2, "count = { range = [0, 3e9], integer = true }", "to 2147483647"),
        (2, "count = { range = [0, 4], step = 0.5 }", "reaches 0.5"),
        (3, "limited = { range = [0, 8], integer = true }", "from 0 to 7"),
        (2, "mode = { range = [1, 4], integer = true }", r"reaches 3, .* values \[1, 2, 4\]"),
        (3, "weights = { range = [0, 1], size = 3 }", "3 values, but the FMU's has 2"),
        (2, "rate = { range = [0, 1], size = 2 }", "2 values, but the FMU's has 1"),
        (2, "rate = { range = [0, 1] }\nrate_alias = { range = [0, 1] }", "rate and rate_alias are aliases"),
    ],
)
def test_invalid_variable_is_refused_before_any_call(study, version, variable, message):
    write_study(study, variables=variable, version=version)
    with pytest.raises(InputError, match=message):
        RunConfig(study.path)


def test_negated_alias_is_refused_before_any_call(study):
    write_study(study, variables="rate = { range = [0, 1] }")
    description = """<fmiModelDescription fmiVersion="1.0" numberOfContinuousStates="0">
        <DefaultExperiment stopTime="1"/><ModelVariables>
        <ScalarVariable name="rate" valueReference="1" variability="parameter">
        <Real start="1"/></ScalarVariable>
        <ScalarVariable name="first" valueReference="2" alias="negatedAlias"><Real/></ScalarVariable>
        </ModelVariables></fmiModelDescription>"""
    with ZipFile(study.directory / "lag.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", description)
    with pytest.raises(InputError, match="first is a negated alias"):
        RunConfig(study.path)


def test_derived_input_outside_the_domain_fails_its_call(study):
    variables = "rate = { range = [0, 50] }\ncount = { expression = 'rate / 0.1' }"
    write_study(study, "output_interval = 1", "stored = { key = 'count' }", variables, version=3)
    table = evaluate_points(study, rate=[0.3, 30])
    assert table["stored[0]"][0] == 3
    assert "count is 300, but the FMU's count accepts only integers from 0 to 255" in table["_error"][1]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("", {"x[0][2]": 0.75, "x[1][1]": 1, "x[1][2]": 1.5, "first[2]": 0.75}),
        ("state = { key = 'x' }", {"state[0][1]": 0.5, "state[1][2]": 1.5}),
        ("last = { key = 'x[1]' }\npeak = { expression = 'max(x[0])' }", {"last[1]": 1, "peak": 0.75}),
    ],
)
def test_array_output_is_one_vector_for_each_element(study, outputs, expected):
    write_study(study, "output_interval = 0.5", outputs, version=3)
    table = evaluate_points(study, rate=[1], gain=[1])
    assert table.loc[0, list(expected)].to_dict() == expected


def test_array_output_is_screened_and_verified(study):
    variables = "rate = { range = [0.5, 1] }\ngain = { range = [1, 2] }\ncount = { values = [1, 2, 3] }"
    write_study(study, "output_interval = 0.5", "x = {}", variables, version=3)
    assert list(study.run().selection.frozen) == ["count"]
    assert study.run_command("verify", "latest", "--repeat", "1")[0] == 0


def test_array_that_was_stored_whole_is_split_without_a_call(study):
    write_study(study, "output_interval = 0.5", "x = {}", version=3)
    log = StageContext.from_config(RunConfig(study.path)).evaluator.journal
    with log.lock_for_writing():
        log.append(
            JournalRecord({"gain": [1.0], "rate": [1.0]}, [1], "ok", "", {"x": [[0, 0, 1, 2, 3, 4]]}, {})
        )
    table = evaluate_points(study, rate=[1], gain=[1])
    assert get_series(table, "x[0]").tolist() == [0, 1, 3] and get_series(table, "x[1]").tolist() == [0, 2, 4]


@pytest.mark.parametrize(("version", "capabilities"), [(2, SINGLE_USE), (3, "")])
def test_error_fails_one_call_and_shows_the_message(study, version, capabilities):
    variables = "gain = { range = [0, 2] }\nmax_gain = { range = [1, 2] }"
    write_study(study, "output_interval = 1", variables=variables, version=version, capabilities=capabilities)
    table = evaluate_points(study, gain=[2, 0.5, 0.25], max_gain=[1.5] * 3)
    assert "DoStep failed" in table["_error"][0] and "gain exceeds 1.5" in table["_error"][0]
    assert table["first[1]"][1:].tolist() == [0.5, 0.25]


def test_failures_latest_finds_a_failed_run(study):
    variables = "gain = { range = [2, 3] }\nmax_gain = { values = [1] }"
    write_study(study, "stop_after_failures = 2", variables=variables)
    with pytest.raises(RunError, match="gain exceeds 1"):
        study.run()
    status, output, _ = study.run_command("failures", "latest", "--json")
    assert status == 0 and json.loads(output)["failed"] == 2
    assert "gain exceeds 1" in json.loads(output)["failures"][0]["stdout"]
