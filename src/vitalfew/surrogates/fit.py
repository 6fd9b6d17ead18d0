"""Building a surrogate. By default the data select among stacked GPs, factorial regression and boosting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from vitalfew.data.scaling import compute_rms
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.boosting import BoostedTrees
from vitalfew.surrogates.factorial.regression import FactorialRegression
from vitalfew.surrogates.gp.fitting import fit_stacked_gp, sample_variance_shares
from vitalfew.surrogates.levels import is_factorial_design
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.perturbations import Perturbations
from vitalfew.surrogates.polynomial import PolynomialRegression
from vitalfew.utils.arrays import Matrix, Vector

__all__ = ["MIN_BOOSTING_ROWS", "SurrogateKind", "fit_surrogate", "sample_variance_shares"]

SurrogateKind = Literal["auto", "linear", "quadratic", "trees"]

# Boosted trees are tried on more rows than this.
MIN_BOOSTING_ROWS = 2_500


@dataclass(frozen=True)
class ModelSelectionSettings:
    # A model that leaves a smaller share of the variance unexplained is selected without a comparison.
    max_unexplained_share: float = 1e-3
    # The most rows on which a GP is checked for that.
    max_test_rows: int = 10_000
    # Trees train on far more rows than a GP, so they are selected up to this ratio of mean squared errors.
    max_boosting_mse_ratio: float = 1.02
    # From this many rows, a GP is also tried on a factorial design.
    min_factorial_gp_rows: int = 60
    # Factorial regression shows which terms are aliased, so a GP needs a squared error this many times less.
    min_gp_advantage: float = 3.0


SETTINGS = ModelSelectionSettings()


def fit_surrogate(
    x: Matrix,
    y: Vector,
    marginals: Sequence[Marginal],
    seed: int,
    state: dict[str, Any] | None = None,
    *,
    kind: SurrogateKind = "auto",
    perturbations: Perturbations | None = None,
) -> Surrogate:
    """Fit a surrogate of one output, or restore one.

    Parameters
    ----------
    x : ndarray of shape (rows, inputs)
        Standardized inputs. The rows must be in random order, since a prefix represents a large table.
    y : ndarray of shape (rows,)
    marginals : sequence of Marginal
        The distribution of each input.
    seed : int
    state : dict, optional
        From `Surrogate.get_state`. It restores its model, whatever the `kind`, on the rows that the model
        was fitted to or on a subset of them.
    kind : {"auto", "linear", "quadratic", "trees"}
    perturbations : Perturbations, optional
        Further rows, which only a GP uses.
    """
    match state["kind"] if state else kind:
        case "linear":
            return PolynomialRegression(x, y, marginals, seed, degree=1)
        case "quadratic":
            return PolynomialRegression(x, y, marginals, seed, degree=2)
        case "trees":
            return BoostedTrees(x, y, marginals, seed)
        case "experiment":
            return FactorialRegression(x, y, marginals, seed, state)
        case "process":
            return fit_stacked_gp(x, y, marginals, seed, state, perturbations)
    if perturbations:
        return fit_stacked_gp(x, y, marginals, seed, perturbations=perturbations)
    if is_factorial_design(x):
        return _fit_factorial_or_gp(x, y, marginals, seed)
    return _fit_gp_or_trees(x, y, marginals, seed)


def _fit_gp_or_trees(x: Matrix, y: Vector, marginals: Sequence[Marginal], seed: int) -> Surrogate:
    gp = fit_stacked_gp(x, y, marginals, seed)
    training_count = len(gp.held_out_rows)
    if len(y) <= max(MIN_BOOSTING_ROWS, 2 * training_count):
        return gp
    rows = np.arange(training_count, len(y))[-SETTINGS.max_test_rows :]
    if _is_close_fit(compute_rms(y[rows] - gp.predict(x[rows])), y[rows]):
        return gp
    trees = BoostedTrees(x, y, marginals, seed)
    is_unseen_by_gp = trees.held_out_rows >= training_count
    rows = trees.held_out_rows[is_unseen_by_gp]
    trees_rmse, gp_rmse = (
        compute_rms(y[rows] - trees.held_out_predictions[is_unseen_by_gp]),
        compute_rms(y[rows] - gp.predict(x[rows])),
    )
    return trees if trees_rmse < SETTINGS.max_boosting_mse_ratio**0.5 * gp_rmse else gp


def _fit_factorial_or_gp(x: Matrix, y: Vector, marginals: Sequence[Marginal], seed: int) -> Surrogate:
    """A few low-order terms may not describe a large design, such as a grid over a rough function."""
    regression = FactorialRegression(x, y, marginals, seed, None)
    if len(y) < SETTINGS.min_factorial_gp_rows:
        return regression
    regression_rmse = compute_rms(y - regression.held_out_predictions)
    if _is_close_fit(regression_rmse, y):
        return regression
    gp = fit_stacked_gp(x, y, marginals, seed)
    return (
        gp
        if SETTINGS.min_gp_advantage**0.5 * compute_rms(y - gp.held_out_predictions) < regression_rmse
        else regression
    )


def _is_close_fit(rmse: float, y: Vector) -> bool:
    return rmse < SETTINGS.max_unexplained_share**0.5 * compute_rms(y - y.mean())
