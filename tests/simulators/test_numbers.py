"""Formatting numbers for a program, and parsing the numbers that it prints."""

import re

import numpy as np
import pytest
from scipy import stats

import vitalfew
from tests.conftest import ROOT, declare_variables, needs_program
from vitalfew import InputError
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.space import Space
from vitalfew.simulators.output_parsing import MissingOutputError, parse_output
from vitalfew.simulators.templates import Template, format_decimal

CUBE_VARIABLES = """
E = { range = [1e9, 3e9] }
alpha = { range = [7e-5, 9e-5] }
T = { range = [50, 150] }
"""


@needs_program("ccx")
@pytest.mark.parametrize("expansion", ["{{ alpha }}", "{{ alpha / 3 * 3.0000000000001 }}"])
@pytest.mark.thorough
def test_calculix_reads_every_number_completely(study, expansion):
    deck = (ROOT / "tests/data/heated-cube.inp.tmpl").read_text()
    study.write("cube.tmpl", deck.replace("{{ alpha }}", expansion))
    rest = r"""
        [outputs]
        growth = { file = "cube.dat", regex = '^\s+7\s+(\S+)' }
        [optimize]
        minimize = "(growth - 0.00777) ** 2 + 1e4 * (alpha - 8.1e-5) ** 2"
        budget = 10
    """
    run = study.write_study(
        "budget = 24",
        CUBE_VARIABLES,
        "templates = { 'cube.inp' = 'cube.tmpl' }",
        rest,
        "command = ['ccx', '-i', 'cube']",
    ).run("optimize")
    for stage in ("evaluations", "confirmation", "optimization"):
        calls = run.table(stage)
        # A free cube of side 1 grows by alpha T.
        assert len(calls) and calls["growth"].tolist() == pytest.approx(
            (calls.alpha * calls["T"]).tolist(), 1e-5
        )


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.thorough(quick_cases=3)
def test_design_values_fit_sixteen_characters_without_distortion(seed):
    rng = np.random.default_rng(seed)
    size = float(f"{rng.uniform(1, 9):.1f}e{rng.integers(-40, 40)}")
    low, high = (float(f"{size * factor:.3g}") for factor in (1, rng.uniform(2, 1000)))
    kinds = [
        (low, high),
        (-high, -low),
        (-low, high),
        {"range": (low, high), "log": True},
        stats.norm(-low, low),
    ]
    unit = rng.random(300)
    for variable in Space.from_mapping(dict(enumerate(kinds))):
        ends = variable.to_coordinates(variable.bounds)
        moved = variable.from_coordinates(ends[0] + unit * np.ptp(ends))
        assert variable.to_coordinates(moved) == pytest.approx(
            ends[0] + unit * np.ptp(ends), abs=1e-8 * np.ptp(ends)
        )
        for value in [*variable.compute_quantiles(unit).tolist(), *moved.tolist(), variable.nominal]:
            text = Template("{{ v }}", "deck", declare_variables("v")).render_point({"v": value})
            assert len(text) <= 16 and float(text) == value
        assert np.array_equal(variable.round_values(moved), moved)


def test_narrow_range_and_literal_values_keep_their_digits():
    third = 1 / 3
    space = Space.from_mapping(
        {"narrow": (1e6, 1e6 + 1e-2), "typed": {"range": (third, 2 * third), "nominal": 3 / 7}}
    )
    unit = np.linspace(0, 1, 1000)
    assert space["narrow"].compute_quantiles(unit) - 1e6 == pytest.approx(unit * 1e-2, abs=1e-9)
    assert space["typed"].compute_quantiles(unit)[[0, -1]].tolist() == [third, 2 * third]
    assert space["typed"].round_values(np.array([3 / 7])).tolist() == [3 / 7]


@pytest.mark.parametrize("width", [16, 20])
def test_number_is_formatted_to_field_width(width):
    for value in (np.random.default_rng(0).normal(size=180) * 10.0 ** np.arange(-90, 90)).tolist():
        text = format_decimal(value, width)
        assert len(text) <= width and float(text) == pytest.approx(value, rel=10.0 ** (7 - width), abs=0)


def test_computed_placeholder_drops_roundoff():
    assert (
        Template("{{ a - b }} {{ a - b : >6 }}", "deck", declare_variables("a", "b")).render_point(
            {"a": 0.06, "b": 0.05}
        )
        == "0.01   0.01"
    )


def write_echo_study(study, variables, placeholder):
    entry = f"command = ['echo', '{{{{ {placeholder} }}}}']"
    return study.write_study(variables=variables, entry=entry, rest="[outputs]\ny = { regex = '(.+)' }")


def test_long_constant_is_written_in_twenty_characters(study):
    variables = "a = { range = [0, 1] }\nc = { range = [-7.123456789012345e-5, -7.123456789012345e-5] }"
    out = write_echo_study(study, variables, "c }} {{ a").run_command("check", "study.toml")[1]
    assert "-7.1234567890123e-05 0.5" in out


@pytest.mark.parametrize(
    ("variables", "placeholder", "accepted"),
    [
        ("ro = { range = [0.03, 0.06] }\nri = { range = [0.02, 0.05] }", "ro - ri : .8f", True),
        ("a = { range = [1, 2] }\nb = { range = [3, 6] }", "a / b : .4f", True),
        ("a = { range = [0.1, 0.7] }", "(a + 0.1) + (1 / 3 - a) : .6f", True),
        ("ro = { range = [0.03, 0.06] }\nri = { range = [0.02, 0.05] }", "ro - ri : .2f", False),
        ("a = { range = [1e-6, 1], log = true }", "a : .4f", False),
        ("a = { range = [1e-6, 1], log = true }", "a : .2e", True),
    ],
)
def test_format_precision_is_checked_against_value_range(study, variables, placeholder, accepted):
    status, _, error = write_echo_study(study, variables, placeholder).run_command("check", "study.toml")
    assert (status == 0) == accepted and ("more digits" in error) != accepted


def parse_with_regex(regex, text, **spec):
    return parse_output("y", OutputSpec(regex=regex, **spec), text).value


@pytest.mark.parametrize(
    "text", ["gain_db = \n 3 warnings", "gain_db =\r\n\r\n3", "gain_db = 5\ngain_db =\n3 warnings"]
)
def test_regex_match_stays_on_its_line(text):
    with pytest.raises(MissingOutputError, match="the line 'gain_db =' has no number"):
        parse_with_regex(r"^gain_db\s*=\s*(\S+)", text)


@pytest.mark.parametrize(
    "number",
    [
        *("1,250.5", "1,5", "12,345,678", "1'250", "1.5k", "10meg", "3u", "2.2µF", "4k7"),
        *("1.5mV", "2j", "1/3", "1.#INF", "1.250,5", "1_250_000.5", "1.234-105", "1.2+105", "1.5e-07"),
        *("1.5D+02", "1.E5", "1.2345-105", "1.5x10^3", "10^3", "-2", "(-2)", "−2", "1:30"),
    ],
)
@pytest.mark.parametrize("regex", [r"y = \D*([\d.]+)", r"([\d.]+)\D*$", r"(\d+\.?\d*)"])
def test_partial_number_is_rejected(number, regex):
    with pytest.raises(MissingOutputError, match=re.escape(f"y = {number}")):
        parse_with_regex(regex, f"y = {number}\n")


@pytest.mark.parametrize(
    ("regex", "text", "value"),
    [
        (r"y = ([\d.]+)", "y = 12dB", 12),
        (r"y = ([\d.]+)", "y = 1.5, z = 2", 1.5),
        (r"y = ([\d.]+)", "y = 1.250,2.5", 1.25),
        (r"y = ([\d.]+)", "y = 1.5,2.5", 1.5),
        (r"y = (\S+)", "y = -1.234-105", -1.234e-105),
        (r"y = ([\d.]+)mm", "y = 1.5mm", 1.5),
        (r"y = (\d+)/\d+", "y = 3/10", 3),
        (r"y\.+(\d+)", "y......15", 15),
        (r"took (\d+)", "It took 15.", 15),
        (r"^7,([^,]+)", "7,12,250", 12),
        (r"^(\d+),", "12,250", 12),
        (r"^\d+,(\d+)$", "12,250", 250),
        (r"step-(\d+)", "step-3", 3),
        (r"^.{10}(.{10})", " 1.000E+00-2.000E+00-3.000E+00", -2),
        (r"^.{10}(.{10})", " 1.000E+00 2.000E+00", 2),
        (r"^\s+7\s+(\S+)", "\n\n   7  1.5\n\n   8  2.5", 1.5),
        (r"y = (\S+)", "y = 1\ry = 2\r", 2),
        (r"forces.*\n\s*\n\s+7\s+(\S+)", "forces\n\n  7  4.5\nmoves\n\n  7  1.5", 4.5),
    ],
)
def test_complete_number_is_parsed_among_other_text(regex, text, value):
    assert parse_with_regex(regex, text) == value


@pytest.mark.parametrize("text", ["x,2\ny,1,250.5\n", "x,2\ny,1,5\n"])
def test_comma_within_number_does_not_split_cell(text):
    with pytest.raises(MissingOutputError, match="one number or two"):
        parse_output("y", OutputSpec(file="out.csv"), text)


@pytest.mark.parametrize(
    ("distribution", "probabilities"),
    [
        (stats.rv_discrete(values=([0.5, 1.5, 2.5], [0.2, 0.3, 0.5])), {0.5: 0.2, 1.5: 0.3, 2.5: 0.5}),
        (stats.rv_discrete(values=([0.1, 0.2, 0.4], [0.2, 0.3, 0.5])), {0.1: 0.2, 0.2: 0.3, 0.4: 0.5}),
        (stats.rv_discrete(values=([1, 5], [0.4, 0.6]))(loc=2), {3: 0.4, 7: 0.6}),
        (stats.bernoulli(0.3, loc=0.5), {0.5: 0.7, 1.5: 0.3}),
        (stats.Binomial(n=2, p=0.5), {0: 0.25, 1: 0.5, 2: 0.25}),
        ({"distribution": stats.binom(2, 0.5, loc=0.5), "range": (1, 3)}, {1.5: 2 / 3, 2.5: 1 / 3}),
    ],
)
def test_discrete_distribution_gives_its_support(distribution, probabilities):
    design = vitalfew.sample({"k": distribution, "u": (0, 1)}, 80)
    assert design.points["k"].value_counts(normalize=True).to_dict() == pytest.approx(probabilities, abs=0.02)
    values, weights = np.array(list(probabilities.items())).T
    deviation = np.sqrt(np.cov(values, aweights=weights, ddof=0))
    scores = vitalfew.score(design, 2 * design.points["k"] / deviation + 12**0.5 * design.points["u"]).scores
    assert scores["y"].tolist() == pytest.approx([0.8, 0.2], abs=0.01)


def test_old_and_new_scipy_distributions_give_same_design():
    newer = vitalfew.sample({"a": stats.Normal(), "b": stats.Normal(mu=3, sigma=2)}, 20)
    assert newer.points.equals(vitalfew.sample({"a": stats.norm(), "b": stats.norm(3, 2)}, 20).points)
    with pytest.raises(InputError, match="not valid"):
        vitalfew.sample({"a": stats.Normal(mu=0, sigma=-1)})


def test_changing_unit_prefix_is_rejected(study):
    study.write(
        "run.awk", 'BEGIN { if (ARGV[1] < 1000) print ARGV[1], "Hz"; else print ARGV[1] / 1000, "kHz" }'
    )
    entry, rest = (
        "command = ['awk', '-f', 'run.awk', '{{ f }}']",
        r"[outputs]" "\n" r"y = { regex = '^(\S+)' }",
    )
    with pytest.raises(InputError, match=r"now in 'k?Hz' and now in 'k?Hz'"):
        study.write_study("", "f = { range = [10, 2000] }", "", rest, entry).run()
