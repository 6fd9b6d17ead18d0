"""The problems of the accuracy suites: functions on the unit cube, with their budgets."""

from dataclasses import dataclass

import numpy as np

from benchmarks.accuracy.simulators import simulate_airfoil, simulate_amplifier, simulate_compressor
from benchmarks.interval_coverage.functions import Function, draw_metafunction

# The probability cut from each tail of a non-uniform input. It varies, so that no model can be tuned to it.
TAIL_CUTS = {
    "Borehole": 1e-3,
    "Sulfur": 1e-2,
    "DampedOscillator": 3e-3,
    "Flood": 1e-4,
    "UndampedOscillator": 2e-2,
    "RSSpeedReducerShaft": 3e-4,
}


@dataclass(frozen=True)
class Problem:
    name: str
    dimension: int
    function: Function
    family: str = "formula"
    calls_per_variable: tuple[int, ...] = (5, 10)
    # Base points of the reference indices, where the family's usual number is too slow.
    reference: int | None = None

    @property
    def budgets(self) -> list[int]:
        return [k * max(self.dimension, 6) for k in self.calls_per_variable]


def load_published_problem(name: str, **size: int) -> Problem:
    """A UQTestFuns model behind its inverse CDFs."""
    import uqtestfuns

    model, cut = getattr(uqtestfuns, name)(**size), TAIL_CUTS.get(name, 0.0)

    def evaluate(unit: np.ndarray) -> np.ndarray:
        columns = [
            marginal.icdf(u if marginal.distribution == "uniform" else cut + (1 - 2 * cut) * u)
            for marginal, u in zip(model.prob_input.marginals, unit.T.copy(), strict=True)
        ]
        return np.ravel(model(np.column_stack(columns)))

    return Problem(name, model.input_dimension, evaluate)


def build_sobol_g(name: str, coefficients: list[float]) -> Problem:
    a = np.array(coefficients)
    return Problem(name, len(a), lambda unit: np.prod((abs(4 * unit - 2) + a) / (1 + a), axis=1))


def random_function(dimension: int, active: int, seed: int, calls: tuple[int, ...]) -> Problem:
    function = draw_metafunction(dimension, active, np.random.default_rng(seed))
    return Problem(f"random{dimension}-{seed}", dimension, function, calls_per_variable=calls)


def build_airfoil_problem(output: str, half_width: float = 0.08) -> Problem:
    name = f"airfoil-{output}" + ("" if half_width == 0.08 else f"-{half_width}")
    return Problem(name, 21, lambda unit: simulate_airfoil(unit, half_width)[output], "simulator")


def build_amplifier_problem(output: str) -> Problem:
    return Problem(
        f"amplifier-{output}", 18, lambda unit: simulate_amplifier(unit)[output], "simulator", reference=2**11
    )


PUBLISHED_NAMES = "Ishigami Borehole WingWeight Piston20D Welch20D Friedman10D Sulfur RobotArm"
PROBLEMS = [
    *map(load_published_problem, PUBLISHED_NAMES.split()),
    build_sobol_g("SobolG12", [0, 1, 4.5, 9] + [99] * 8),
    random_function(15, 10, seed=1, calls=(5, 10)),
    random_function(40, 12, seed=2, calls=(3, 5)),
    random_function(120, 15, seed=3, calls=(2,)),
    *map(build_airfoil_problem, ["CL", "CD", "CM"]),
]
# Further problems that the model was developed on.
DEVELOPMENT = [
    *map(load_published_problem, ["Alemazkoor20D", "DampedOscillator", "Flood", "OTLCircuit", "Dette8D"]),
    load_published_problem("MorrisM", input_dimension=12),
    random_function(20, 8, seed=4, calls=(5, 10)),
    build_amplifier_problem("gain"),
]
# Problems that had no part in choosing the model or its priors.
HELD_OUT = [
    *map(load_published_problem, ["UndampedOscillator", "RSSpeedReducerShaft", "DetteCurved"]),
    *(
        load_published_problem(name, input_dimension=8)
        for name in ["SobolLevitan", "BratleyD", "GenzCornerPeak"]
    ),
    random_function(15, 10, seed=11, calls=(5, 10)),
    random_function(40, 12, seed=12, calls=(3, 5)),
    random_function(80, 15, seed=13, calls=(2,)),
    build_amplifier_problem("bandwidth"),
    build_airfoil_problem("CD", half_width=0.04),
    build_airfoil_problem("Top_Xtr"),
    Problem(
        "compressor", 154, lambda unit: simulate_compressor(unit)["efficiency"], "simulator", (2,), 2**11
    ),
]
SUITES = {"reference": PROBLEMS, "development": DEVELOPMENT, "held-out": HELD_OUT}
# Problems whose error is followed over many budgets.
CURVES = {
    "Borehole": [24, 40, 80, 160, 320],
    "WingWeight": [30, 50, 100, 200, 400],
    "random15-1": [45, 75, 150, 300, 600],
    "airfoil-CM": [63, 105, 210, 420],
}
