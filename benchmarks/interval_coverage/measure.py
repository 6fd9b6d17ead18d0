"""Screening one case, and comparing the result with the true scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import vitalfew
from benchmarks.interval_coverage.cases import Case, draw_case
from benchmarks.studies import create_temporary_study, run_quietly
from vitalfew.report.result import Result
from vitalfew.selection.verdict import Selection

TOLERANCE = 0.01
# A true score this far outside its interval is a gross miss.
MAX_INTERVAL_MISS = 0.1


@dataclass(frozen=True)
class Outcome:
    number: int
    kind: str
    # How far the worst true score lies outside its interval.
    interval_miss: float
    # The share of importance given to the wrong variable.
    error: float
    # The mean width of the intervals of true scores over 0.01.
    width: float
    verdict: str
    loss: float

    @property
    def is_gross_miss(self) -> bool:
        return self.interval_miss > MAX_INTERVAL_MISS or self.loss > 2 * TOLERANCE


def screen_case(case: Case, number: int) -> tuple[Result, Selection]:
    if case.rows is not None:
        assessment = vitalfew.assess(
            pd.DataFrame(case.rows, columns=case.names), case.evaluate_with_noise(case.rows)
        )
        return assessment.result, assessment.selection
    model = f"from {draw_case.__module__} import draw_case\nf = draw_case({number}).evaluate_with_noise"
    variables = dict(zip(case.names, case.variables, strict=True))
    with create_temporary_study(
        0, model, "matrix", variables=variables, budget=case.budget, seed=number
    ) as directory:
        run = run_quietly(directory)
        return run.result, run.selection


def measure_case(number: int) -> Outcome:
    case = draw_case(number)
    result, selection = screen_case(case, number)
    truth = case.compute_true_scores()
    # An input that never varied in the rows has no score, and none to miss.
    scores, low, high = (
        table["y"].fillna(0).to_numpy() for table in (result.scores, result.low, result.high)
    )
    return Outcome(
        number=number,
        kind=case.kind,
        interval_miss=float(np.maximum(low - truth, truth - high).max().clip(0)),
        error=float(abs(scores - truth).sum() / 2),
        width=float((high - low)[truth > 0.01].mean()),
        verdict=selection.verdict,
        loss=case.compute_true_loss(selection.frozen) if selection.verdict == "reduce" else 0.0,
    )
