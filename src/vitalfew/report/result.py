"""The public `Result`: scores with predictions, a notebook view and a matplotlib figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

from vitalfew.data.scores import QUANTITIES, Scores
from vitalfew.prediction.points import PointsLike
from vitalfew.prediction.predictor import Prediction, Predictor
from vitalfew.report.page import render_template
from vitalfew.report.sentences import MAX_SHOWN_OUTPUTS
from vitalfew.sensitivity.fitting import FittedOutputGroup
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.utils.errors import InputError, format_unknown_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from vitalfew.prediction.regressor import Regressor


@dataclass(frozen=True, eq=False, repr=False)
class Result(Scores):
    """The scores of a screening, as `score` returns them.

    Attributes
    ----------
    scores, indices : DataFrame
        Variables (or groups) by outputs: the technique's indices scaled to sum to 1, and the indices.
    std, low, high, significant : DataFrame
        Each score's standard deviation, its 95% interval, and whether score - 3 std > 0.
    p_values : DataFrame
        NaN for a technique that tests nothing.
    variance, unexplained : Series
        Each output's variance, and the share of it that held-out predictions miss (NaN without a model).
    interactions : DataFrame
        Columns: output, first, second, strength.
    technique, reason : str
        Which technique ran, and why.
    seed, rows, failed : int
        The seed, the distinct rows or calls, and how many of them lack an output.
    warnings : list of str

    Examples
    --------
    >>> design = vitalfew.sample({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, budget=20)
    >>> vitalfew.score(design, {"y": design.points @ [2, 1, 0]}).significant["y"].to_dict()
    {'a': True, 'b': True, 'c': False}
    """

    _predictor: Predictor

    @classmethod
    def from_scorer(
        cls, scorer: Scorer, labels: list[str] | None, fitted: Sequence[FittedOutputGroup] = ()
    ) -> Result:
        """Score in the order of `labels`. An unscored one gets NaN, so that positions match a table's."""
        scores, space = scorer.score(fitted), scorer.dataset.space
        ordered = {name: getattr(scores, name).reindex(labels) for name in QUANTITIES}
        names = labels if labels and len(space.group_members) == len(space) else space.names
        return cls(
            **vars(scores) | ordered, _predictor=Predictor(scorer.dataset, scorer.surrogate_states, {}, names)
        )

    def predict(self, points: PointsLike) -> Prediction:
        """Predict every output at these points, with 95% intervals, by the default surrogate.

        Parameters
        ----------
        points : DataFrame, mapping, list of mappings, or array of shape (points, variables)
            A variable that is left out is at its nominal value, or for a table at its middle row's.

        Returns
        -------
        Prediction

        Examples
        --------
        >>> design = vitalfew.sample({"a": (0, 1), "b": (0, 1)}, budget=20)
        >>> result = vitalfew.score(design, {"y": design.points @ [2, 1]})
        >>> result.predict({"a": [0.1, 0.9]}).mean["y"].round(2).tolist()
        [0.7, 2.3]
        """
        return self._predictor.predict(points)

    def surrogate(self, output: str | None = None) -> Regressor:
        """One output's surrogate, as a fitted scikit-learn regressor that pickles.

        Parameters
        ----------
        output : str, optional
            Needed where there are several. A vector's name stands for all its points.

        Returns
        -------
        Regressor
        """
        from vitalfew.prediction.regressor import Regressor

        return Regressor.from_predictor(self._predictor, output)

    def plot(self, outputs: str | list[str] | None = None, top: int = 20) -> Figure:
        """Draw the scores as bars with their 95% intervals.

        Parameters
        ----------
        outputs : str or list of str, optional
            One panel each. By default, the first few outputs.
        top : int
            The most variables in a panel.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return _plot_scores(self, outputs, top)

    def _repr_html_(self) -> str:
        return render_result_html(self)


def render_result_html(result: Result, headline: str = "") -> str:
    tables = {
        output: [
            (name, score, result.low.at[name, output], result.high.at[name, output])
            for name, score in result.scores[output].nlargest(20).dropna().items()
        ]
        for output in result.scores.columns[:MAX_SHOWN_OUTPUTS]
    }
    return render_template("notebook.html", result=result, headline=headline, tables=tables)


def _plot_scores(result: Result, outputs: str | list[str] | None, top: int) -> Figure:
    import matplotlib.pyplot as plt

    outputs = (
        [outputs] if isinstance(outputs, str) else outputs or list(result.scores.columns[:MAX_SHOWN_OUTPUTS])
    )
    for name in outputs:
        if name not in result.scores:
            raise InputError(format_unknown_name("output", name, result.scores))
    column_count = min(len(outputs), 3)
    row_count, height = ceil(len(outputs) / column_count), 1 + 0.25 * min(top, len(result.scores))
    figure = plt.figure(figsize=(4.5 * column_count, height * row_count), layout="constrained")
    for i, output in enumerate(outputs):
        axes, scores = (
            figure.add_subplot(row_count, column_count, i + 1),
            result.scores[output].nlargest(top).dropna(),
        )
        low, high = result.low.loc[scores.index, output], result.high.loc[scores.index, output]
        errors = None if low.isna().all() else [scores - low, high - scores]
        axes.barh(range(len(scores)), scores, xerr=errors, color="#2b6cb0")
        axes.set_yticks(range(len(scores)), scores.index, parse_math=False)
        axes.set_title(output, parse_math=False)
        axes.set_xlabel(f"normalized index ({result.technique})")
        axes.invert_yaxis()
    return figure
