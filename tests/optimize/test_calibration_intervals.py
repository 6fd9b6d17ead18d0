"""A calibration's intervals cover every allowed fit, and only a fit that explains the data identifies."""

import pickle

import numpy as np
import pytest
from scipy import linalg, optimize, signal, stats

from vitalfew import Optimizer

TIME = np.linspace(0, 5, 60)
DECAY_VARIABLES = {"A": (0.5, 5), "k": (0.1, 3), "c": (-1, 1)}
RATE_VARIABLES = {"k1": (0.1, 3), "k2": (0.1, 3)}


def run_calibration(model, variables, measured, total=60, noise=None, **options):
    optimizer = Optimizer(
        variables, match={"y": measured}, noise=noise and {"y": noise}, total=total, **options
    )
    while len(points := optimizer.ask(8)):
        optimizer.tell(points, [{"y": model(**point)} for point in points.to_dict("records")])
    return optimizer


def add_noise(values, std, seed=0):
    return np.random.default_rng(seed).normal(values, std)


def covers_point(fit, point):
    return all(fit["low"][name] <= value <= fit["high"][name] for name, value in point.items())


def get_half_widths(fit):
    return np.array([fit["high"][name] - fit["low"][name] for name in fit["low"]]) / 2


def compute_decay(A, k, c):
    return A * np.exp(-k * TIME) + c


def compute_oscillation(A, d, w):
    return A * np.exp(-d * TIME) * np.sin(w * TIME)


def compute_two_decays(k1, k2):
    return np.exp(-k1 * TIME) + np.exp(-k2 * TIME)


@pytest.mark.thorough
@pytest.mark.parametrize("frequency", [17, 3.5, 13])
def test_unspent_calls_find_the_global_minimum(frequency):
    measured = add_noise(compute_oscillation(1.2, 0.3, frequency), 0.02)
    variables = {"A": (0.5, 2), "d": (0.05, 1), "w": (1, 20)}
    fit = run_calibration(compute_oscillation, variables, measured, 80).fit
    expected, covariance = optimize.curve_fit(
        lambda _, *x: compute_oscillation(*x), TIME, measured, [1.2, 0.3, frequency]
    )
    assert covers_point(fit, dict(zip(variables, expected, strict=True)))
    assert fit["determined"] == list(variables)
    ratios = get_half_widths(fit) / (2 * np.sqrt(covariance.diagonal()))
    assert (ratios > 0.9).all()
    assert (ratios < 2).all()


@pytest.mark.thorough
@pytest.mark.parametrize("noise", [None, 0.02])
def test_fit_that_explains_little_determines_nothing(noise):
    measured = add_noise(compute_oscillation(1.2, 0.3, 17), 0.02)
    optimizer = run_calibration(
        compute_oscillation, {"A": (0.5, 2), "d": (0.05, 1), "w": (1, 9)}, measured, 8, noise
    )
    fit = optimizer.fit
    assert fit["poorly_fitted"] == fit["unexplained"] == ["y"]
    assert fit["determined"] == []
    assert (fit["low"]["w"], fit["high"]["w"]) == (1, 9)
    assert optimizer.best["headline"].startswith("No fit was found that explains y.")


def test_autocorrelated_misfit_determines_nothing():
    measured = add_noise(0.3 + 0.6 * TIME + 0.1 * np.sin(3 * TIME), 0.01)
    fit = run_calibration(lambda a, b: a + b * TIME, {"a": (0, 1), "b": (0, 1)}, measured).fit
    assert (fit["unexplained"], fit["poorly_fitted"], fit["determined"]) == (["y"], [], [])
    assert covers_point(fit, {"a": 0.3, "b": 0.6})


@pytest.mark.thorough
@pytest.mark.parametrize("rates", [(0.5, 2.0), (2.6, 1.2), (0.3, 0.9)])
def test_both_fits_of_exchangeable_rates_are_reported(rates):
    optimizer = run_calibration(
        compute_two_decays, RATE_VARIABLES, add_noise(compute_two_decays(*rates), 0.005), 36
    )
    fit, points = optimizer.fit, [optimizer.best["point"]]
    points += [other["point"] for other in fit["alternatives"]]
    expected = np.array([sorted(rates), sorted(rates, reverse=True)])
    assert np.array(sorted(list(point.values()) for point in points)) == pytest.approx(expected, rel=0.05)
    assert all(covers_point(fit, {"k1": k1, "k2": k2}) for k1, k2 in expected)
    assert fit["determined"] == []


GAINS = {"p": 1.0, "q": 1.5}
CHOICE_VARIABLES = {"material": {"choices": list(GAINS)}, "k": (0.1, 3), "A": (0.5, 2)}


def compute_scaled_decay(material, k, A):
    return compute_decay(A, GAINS[material] * k, 0)


def test_choice_that_trades_against_a_number_gives_two_fits():
    optimizer = run_calibration(
        compute_scaled_decay, CHOICE_VARIABLES, add_noise(compute_decay(1.2, 1.5, 0), 0.01), 35
    )
    fit = optimizer.fit
    points = [optimizer.best["point"], *(other["point"] for other in fit["alternatives"])]
    assert {point["material"]: point["k"] for point in points} == pytest.approx(
        {"p": 1.5, "q": 1.0}, rel=0.03
    )
    assert covers_point(fit, {"k": 1.0})
    assert covers_point(fit, {"k": 1.5})
    assert fit["determined"] == ["A"]


def test_choice_that_the_budget_leaves_unfitted_widens_the_intervals():
    fit = run_calibration(
        compute_scaled_decay, CHOICE_VARIABLES, add_noise(compute_decay(1.2, 1.5, 0), 0.01), 9
    ).fit
    assert len(fit["unresolved"]) == 1
    assert fit["determined"] == []
    assert (fit["low"]["k"], fit["high"]["k"]) == (0.1, 3)


def test_choice_that_cannot_fit_is_ruled_out():
    def compute_curve(shape, k):
        return np.exp(-k * TIME) if shape == "exponential" else 1 / (1 + k * TIME)

    variables = {"shape": {"choices": ["exponential", "hyperbolic"]}, "k": (0.1, 3)}
    optimizer = run_calibration(
        compute_curve, variables, add_noise(compute_curve("hyperbolic", 2.2), 0.01), 40
    )
    assert optimizer.best["point"] == {"shape": "hyperbolic", "k": pytest.approx(2.2, abs=0.05)}
    assert (optimizer.fit["alternatives"], optimizer.fit["determined"]) == ([], ["k"])


@pytest.mark.thorough
@pytest.mark.parametrize(("coefficient", "is_stated"), [(0.9, True), (0.6, True), (0.9, False)])
def test_intervals_allow_for_autocorrelated_noise(coefficient, is_stated):
    design = np.column_stack([np.ones(60), TIME])
    inverse = np.linalg.pinv(design)
    covariance = 0.05**2 * inverse @ linalg.toeplitz(coefficient ** np.arange(60)) @ inverse.T
    covered, half_widths = [], []
    for seed in range(12):
        innovations = np.random.default_rng(seed).normal(0, 0.05 * np.sqrt(1 - coefficient**2), 300)
        measured = design @ [0.4, 0.6] + signal.lfilter([1], [1, -coefficient], innovations)[-60:]
        optimizer = run_calibration(
            lambda a, b: design @ [a, b], {"a": (0, 1), "b": (0, 1)}, measured, 6, 0.05 if is_stated else None
        )
        fit = optimizer.fit
        covered += [covers_point(fit, {"a": 0.4}), covers_point(fit, {"b": 0.6})]
        half_widths.append(get_half_widths(fit))
        assert not (is_stated and fit["unexplained"])
    assert sum(covered) >= stats.binom.ppf(0.01, 24, 0.95)
    assert np.median(half_widths, axis=0) == pytest.approx(
        1.96 * np.sqrt(covariance.diagonal()), rel=0.35 if is_stated else 0.5
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("step", "noise"), [(0.1, None), (0.1, 0.05), (0.125, 0.05)])
def test_difference_steps_exceed_the_resolution_of_a_rounded_output(step, noise):
    measured = add_noise(compute_decay(2, 0.8, 0.3), 0.05)
    fit = run_calibration(
        lambda **x: (compute_decay(**x) / step).round() * step, DECAY_VARIABLES, measured, 25, noise
    ).fit
    expected, covariance = optimize.curve_fit(lambda _, *x: compute_decay(*x), TIME, measured, [2, 0.8, 0.3])
    assert covers_point(fit, dict(zip(DECAY_VARIABLES, expected, strict=True)))
    assert fit["determined"] == [
        "A",
        "k",
        "c",
    ]
    ratios = get_half_widths(fit) / (2 * np.sqrt(covariance.diagonal()))
    assert (ratios > 0.9).all()
    assert (ratios < 2.5).all()


@pytest.mark.thorough
@pytest.mark.parametrize("std", [0.003, 0])
def test_fractions_that_sum_to_one_get_the_intervals_of_constrained_regression(std):
    design = np.column_stack([np.exp(-TIME), np.sin(TIME), TIME / 5])
    measured, variables = add_noise(design @ [0.2, 0.5, 0.3], std, seed=2), dict.fromkeys("abc", (0, 1))
    fit = run_calibration(
        lambda a, b, c: design @ [a, b, c], variables, measured, require=["a + b + c == 1"]
    ).fit
    basis = np.array([[1, 0], [0, 1], [-1, -1]])
    solution, (squares,), *_ = np.linalg.lstsq(design @ basis, measured - design[:, 2])
    expected = basis @ solution + [0, 0, 1]
    variances = (
        (basis @ np.linalg.inv(basis.T @ design.T @ design @ basis) @ basis.T).diagonal() * squares / 58
    )
    half_widths = stats.t.ppf(0.975, 58) * np.sqrt(variances)
    assert list(fit["low"].values()) == pytest.approx(expected - half_widths, abs=2e-4)
    assert list(fit["high"].values()) == pytest.approx(expected + half_widths, abs=2e-4)
    assert (fit["determined"], fit["unexplained"]) == (["a", "b", "c"], [])


def test_collinear_fractions_stay_within_their_input_constraint():
    measured, variables = add_noise(0.7 * TIME, 0.01), dict.fromkeys("abc", (0, 1))
    fit = run_calibration(lambda a, b, c: a * TIME, variables, measured, require=["a + b + c == 1"]).fit
    assert (fit["low"]["b"], fit["high"]["b"]) == pytest.approx((0, 0.3), abs=0.005)
    assert fit["determined"] == ["a"]


def test_ordering_constraint_leaves_one_of_two_mirrored_fits():
    measured = add_noise(compute_two_decays(0.5, 2), 0.005)
    optimizer = run_calibration(compute_two_decays, RATE_VARIABLES, measured, 20, require=["k1 <= k2"])
    assert optimizer.best["point"] == pytest.approx({"k1": 0.5, "k2": 2}, rel=0.03)
    assert (optimizer.fit["alternatives"], optimizer.fit["determined"]) == ([], ["k1", "k2"])


def test_active_constraint_gives_the_constrained_least_squares_fit():
    measured = add_noise(compute_decay(3, 1, 0.5), 0.05)
    optimizer = run_calibration(compute_decay, DECAY_VARIABLES, measured, 30, constraints=["max(y) <= 3.4"])
    (k, c), _ = optimize.curve_fit(lambda _, k, c: compute_decay(3.4 - c, k, c), TIME, measured, [1, 0.5])
    assert optimizer.best["feasible"]
    assert optimizer.best["point"] == pytest.approx({"A": 3.4 - c, "k": k, "c": c}, abs=0.01)


def test_integer_is_fitted_with_the_number_that_it_trades_against():
    def compute_curve(n, k):
        return (1 - np.exp(-k * TIME)) ** n

    variables = {"n": {"range": (1, 8), "integer": True}, "k": (0.3, 3)}
    optimizer = run_calibration(compute_curve, variables, add_noise(compute_curve(7, 1.1), 0.003), 18)
    assert optimizer.best["point"] == {"n": 7, "k": pytest.approx(1.1, abs=0.01)}
    assert covers_point(optimizer.fit, {"n": 7})


def test_search_that_is_pickled_after_every_call_makes_the_same_calls():
    measured = add_noise(compute_two_decays(0.5, 2), 0.005)
    optimizer = Optimizer(RATE_VARIABLES, match={"y": measured}, total=16)
    while len(points := optimizer.ask(8)):
        optimizer.tell(points, [{"y": compute_two_decays(**point)} for point in points.to_dict("records")])
        optimizer = pickle.loads(pickle.dumps(optimizer))
    assert optimizer.calls.equals(run_calibration(compute_two_decays, RATE_VARIABLES, measured, 16).calls)


def test_output_that_never_changes_leads_the_headline():
    optimizer = run_calibration(
        lambda a, b: np.exp(-TIME), {"a": (0, 1), "b": (0, 1)}, add_noise(2 * np.exp(-TIME), 0.01)
    )
    assert optimizer.best["headline"].startswith("No variable changes y: every call gave the same values.")
    assert optimizer.fit["constant"] == ["y"]
    assert optimizer.fit["determined"] == []
    assert len(optimizer.calls) <= 30
