"""A recorded run, opened from the store alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitalfew.data.dataset import concat_tables
from vitalfew.store.runs import (
    ENTRY_KEYS,
    Manifest,
    find_run,
    get_run_directory,
    list_run_entries,
    read_manifest,
)
from vitalfew.store.store import DEFAULT_DIRECTORY, Store
from vitalfew.utils.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from vitalfew.optimize.reduced import ReducedProblem
    from vitalfew.prediction.points import PointsLike
    from vitalfew.prediction.predictor import Prediction, Predictor
    from vitalfew.prediction.regressor import Regressor
    from vitalfew.report.result import Result
    from vitalfew.selection.verdict import Selection
    from vitalfew.workflow.context import StageContext

FRONT_FILE = "front.csv"


class Run:
    """One recorded run of a study.

    Attributes
    ----------
    id : str
    directory, report : Path
        Its directory in the store, and its HTML page.
    result, error_ratio, selection
        The scores, their validation, and the verdict.
    calls : dict
        How many were `new`, `reused` and `failed`, and with `blackbox.earlier` how many rows came from there.
    best : dict or None
        After an optimization, the best design's `point` and `outputs`, and whether it is `feasible`.
    front : DataFrame or None
        With several objectives, the inputs and outputs of each design on the front. `best` is its knee.
    fit : dict or None
        With `match`: `rmse` by output, `low` and `high` by variable, and the sets that are `inseparable`.
    """

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self.id: str = manifest["run"]
        self.directory = get_run_directory(store, self.id)
        self.report = self.directory / "report.html"

    def __repr__(self) -> str:
        return f"Run {self.id}: {self.manifest.get('result', {}).get('headline', self.manifest['status'])}"

    def _repr_html_(self) -> str:
        from vitalfew.report.result import render_result_html

        return render_result_html(self.result, self.selection.headline)

    @property
    def study_file(self) -> Path:
        """The study's current path if it moved with the store, and otherwise its path during the run."""
        relocated_path = (self.store.directory / self.manifest["study_file_from_store"]).resolve()
        return relocated_path if relocated_path.is_file() else Path(self.manifest["study_file"])

    @property
    def result_document(self) -> dict[str, Any]:
        """The manifest's result: the verdict, scores and counts as JSON data."""
        if "result" not in self.manifest:
            raise InputError(f"Run {self.id} has no result: its status is {self.manifest['status']}.")
        return self.manifest["result"]

    @cached_property
    def context(self) -> StageContext:
        from vitalfew.workflow.context import StageContext

        return StageContext.from_manifest(self.store, self.manifest)

    @property
    def variable_order(self) -> list[str]:
        """The variables in the study file's order. The stages use the order under which points were drawn."""
        declared_names = self.context.study.blackbox and self.manifest.get("variable_order")
        inputs = self.context.study.inputs
        names = [element for name in declared_names or () for element in inputs.arrays.get(name, [name])]
        return [name for name in names if name in inputs.scalars] or self.context.space.names

    @cached_property
    def _labels(self) -> list[str]:
        space = self.context.space
        return list(dict.fromkeys(space[name].spec.group or name for name in self.variable_order))

    @cached_property
    def _predictor(self) -> Predictor:
        from vitalfew.prediction.predictor import Predictor

        assert self.result_document
        context = self.context
        predictor = Predictor(
            context.prepared, context.surrogate_states, context.study.outputs, self.variable_order
        )
        if not context.study.blackbox:
            return predictor
        tables = [context.evaluations.table]
        if context.has_design:
            later_tables = [
                self.table(name) for name in ("confirmation", "optimization") if name in context.stages
            ]
            tables += filter(len, later_tables)
        dataset = context.build_dataset(concat_tables(tables).reset_index(drop=True))
        return predictor.condition_on_dataset(
            dataset, len(tables[0]), context.evaluations.clustered_rows or []
        )

    def _sort_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` in the study file's order, if it has one row per variable or group."""
        return table.loc[self._labels] if set(table.index) == set(self._labels) else table

    @property
    def result(self) -> Result:
        from vitalfew.data.scores import QUANTITIES
        from vitalfew.report.result import Result

        scores = self.context.adjusted_scores
        ordered = {name: self._sort_rows(getattr(scores, name)) for name in QUANTITIES}
        return Result(**vars(scores) | ordered, _predictor=self._predictor)

    def predict(self, points: PointsLike) -> Prediction:
        """Predict every output at these points, with 95% intervals. It needs only the store.

        Parameters
        ----------
        points : DataFrame, mapping, list of mappings, or array of shape (points, variables)
            A variable that is left out is at its nominal value, or for a table at its middle row's.

        Returns
        -------
        Prediction

        Examples
        --------
        >>> prediction = open_run(store="wing/.vitalfew").predict({"load_factor": [3, 5]})
        >>> prediction.mean["weight"].is_monotonic_increasing
        True
        """
        return self._predictor.predict(points)

    def surrogate(self, output: str | None = None) -> Regressor:
        """One output's surrogate, as a fitted scikit-learn regressor that pickles and needs no store.

        Parameters
        ----------
        output : str, optional
            Needed where there are several. A vector's name stands for all its points.

        Returns
        -------
        Regressor

        Examples
        --------
        >>> open_run(store="wing/.vitalfew").surrogate("weight").n_features_in_
        10
        """
        from vitalfew.prediction.regressor import Regressor

        return Regressor.from_predictor(self._predictor, output)

    @property
    def selection(self) -> Selection:
        selection = self.context.selection
        kept_names = set(selection.keep)
        return replace(selection, keep=[name for name in self.variable_order if name in kept_names])

    @property
    def error_ratio(self) -> pd.DataFrame:
        return self._sort_rows(self.context.error_ratio)

    @property
    def calls(self) -> dict[str, int]:
        return self.result_document["calls"]

    @property
    def best(self) -> dict[str, Any] | None:
        return self.result_document.get("best")

    @property
    def front(self) -> pd.DataFrame | None:
        return self.table("front") if "front" in self.result_document else None

    @property
    def fit(self) -> dict[str, Any] | None:
        return self.result_document.get("fit")

    def table(self, stage: str) -> pd.DataFrame:
        """Return the artifact of `stage`, such as `evaluations` or `variability`."""
        return self.context.read_artifact(stage)[0]

    def reduced_problem(
        self,
        *,
        minimize: str | None = None,
        maximize: str | None = None,
        constraints: Sequence[str] | None = None,
    ) -> ReducedProblem:
        """The kept variables as a problem for any optimizer.

        Parameters
        ----------
        minimize, maximize : str, optional
            An expression of outputs and variables. By default the study's, or its only output.
        constraints : sequence of str, optional
            Inequalities such as ``"gain >= 55"``. By default the study's.

        Returns
        -------
        ReducedProblem
            A callable cost, with `bounds`, `start` and `constraints` in SciPy's forms.

        Examples
        --------
        >>> with open_run(store="wing/.vitalfew").reduced_problem(minimize="weight") as problem:
        ...     problem(problem.start) < 250
        True
        """
        from vitalfew.workflow.reduced_problem import build_reduced_problem

        return build_reduced_problem(self, minimize, maximize, constraints)

    def summary(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        manifest, result = self.manifest, self.manifest.get("result", {})
        stages = manifest["stages"].items()
        return {
            **{
                key: manifest[key]
                for key in ("run", "name", "status", "error", "seed", "changed")
                if key in manifest
            },
            "directory": str(self.directory),
            "report": str(self.report) if result else None,
            **result,
            **({"front_csv": str(self.directory / FRONT_FILE)} if "front" in result else {}),
            "warnings": manifest["notices"] + result.get("warnings", []),
            "artifacts": {
                name: str(self.store.get_path(record))
                for name, record in stages
                if record["file"].endswith(".parquet")
            },
            "cached": [name for name, record in stages if record["cached"]],
        }


def open_run(run: str = "latest", store: str | Path = DEFAULT_DIRECTORY) -> Run:
    """Open a recorded run. It needs only the store, and makes no call.

    Parameters
    ----------
    run : str
        Its id, a unique start or end of the id, or ``"latest"``.
    store : str or Path
        The store's directory.

    Returns
    -------
    Run

    Examples
    --------
    >>> open_run(store="wing/.vitalfew").selection.verdict
    'reduce'
    """
    opened_store = Store(store)
    return Run(opened_store, read_manifest(opened_store, find_run(opened_store, run)))


def history(store: str | Path = DEFAULT_DIRECTORY) -> pd.DataFrame:
    """List every run in a store.

    Parameters
    ----------
    store : str or Path
        The store's directory.

    Returns
    -------
    DataFrame
        One row a run, oldest first, with its status, verdict and counts of calls.

    Examples
    --------
    >>> history("wing/.vitalfew")["status"].iloc[-1]
    'completed'
    """
    import pandas as pd

    rows = [entry | (entry["calls"] or {}) for entry in list_run_entries(Store(store))]
    columns = [*(key for key in ENTRY_KEYS if key != "calls"), "kept", "new", "reused", "failed"]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(started=pd.to_datetime(table["started"]))
