"""`Optimizer`: the evaluation loop in memory, answered by its caller, with no flow, store or worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from vitalfew.api.observations import UNSOLICITED, match_pending_points, parse_observations
from vitalfew.api.screening import VariableLike, resolve_seed, validate_count
from vitalfew.data.dataset import REPLICATE, Dataset, Points, infer_replicate_indices
from vitalfew.data.point_table import PointTable
from vitalfew.data.sentinels import mask_sentinels
from vitalfew.evaluation.loop import EvaluationLoop, LoopState
from vitalfew.optimize.dispatch import build_result
from vitalfew.optimize.interface import OptimizationProblem, get_fixed_values, get_optimizer_factory
from vitalfew.optimize.result import OptimizationResult
from vitalfew.optimize.verification import VerifiedOptimizer
from vitalfew.prediction.points import PointsLike
from vitalfew.problem.box import get_design_variable_names
from vitalfew.problem.objectives import ObjectiveTexts
from vitalfew.problem.space import Space
from vitalfew.report.result import Result
from vitalfew.sensitivity.arguments import TableLike
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.registry import AUTO
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.store.archive import write_archive
from vitalfew.store.schemas import dump_dataset, dump_space, dump_table, load_dataset, load_space, load_table
from vitalfew.study.file import load_measurement_files
from vitalfew.study.schema import OptimizeSpec
from vitalfew.utils.config import DEFAULT_SEED, compute_default_budget
from vitalfew.utils.errors import InputError
from vitalfew.utils.records import Document
from vitalfew.workflow.stages.optimization import measure_coverage
from vitalfew.workflow.stages.optimization_results import build_best_design

type Measurements = Mapping[str, float | Sequence[float] | str | Path | Mapping[str, Any]]


class Optimizer:
    """Optimize, trade off or calibrate in your own loop: `ask` for points, and `tell` their outputs.

    `save` stores it at any time, with its calls and its pending points.

    Parameters
    ----------
    variables : mapping
        As in `sample`.
    minimize, maximize : str or sequence of str, optional
        Expressions of outputs and variables. Two to four in all make a trade-off.
    constraints : sequence of str
        Comparisons such as ``"stress <= 250"``. One that names only inputs is never violated.
    total : int, optional
        The maximum number of calls to ask for. The default grows with the number of variables.
    seed : int or None
        None draws a fresh one.
    require : sequence of str
        As in `sample`.
    match, noise : mapping, optional
        In place of objectives: by output, the measurements to fit, and their standard deviation, in
        any form that the study file takes.
    optimizer : str
        As in the study file.

    Examples
    --------
    >>> optimizer = vitalfew.Optimizer({"a": (-1, 1), "b": (-1, 1)}, minimize="y", total=20)
    >>> while len(points := optimizer.ask(4)):
    ...     optimizer.tell(points, {"y": (points["a"] - 0.3) ** 2 + points["b"] ** 2})
    >>> round(optimizer.best["point"]["a"], 1)
    0.3
    """

    def __init__(
        self,
        variables: Mapping[str, VariableLike],
        *,
        minimize: ObjectiveTexts = None,
        maximize: ObjectiveTexts = None,
        constraints: Sequence[str] = (),
        total: int | None = None,
        seed: int | None = DEFAULT_SEED,
        require: Sequence[str] = (),
        match: Measurements | None = None,
        noise: Measurements | None = None,
        optimizer: str = AUTO,
    ) -> None:
        keys = load_measurement_files({"match": dict(match or {}), "noise": dict(noise or {})}, Path()) | {
            "minimize": minimize,
            "maximize": maximize,
            "constraints": constraints,
            "optimizer": optimizer,
            "total": None if total is None else validate_count("total", total),
        }
        self._spec = OptimizeSpec.from_mapping(keys, "Optimizer")
        require = [require] if isinstance(require, str) else require
        declarations = Space.from_mapping(variables, require).declarations
        input_constraints = declarations.select_input_constraints(self._spec.constraints)
        self._space = Space.from_mapping(variables, [*require, *input_constraints])
        variable_count = len(get_design_variable_names(self._space))
        if not variable_count:
            raise InputError("There is nothing to optimize: every variable is a condition or a constant.")
        get_optimizer_factory(optimizer)
        self._goal = self._spec.build_goal(self._space.declarations)
        self._fixed_values = get_fixed_values(self._space, (), {})
        self.total, self.seed = self._spec.total or compute_default_budget(variable_count), resolve_seed(seed)
        self._state = LoopState.from_pending(pd.DataFrame([self._space.nominal])[:0])
        # The number of pending points, the last ones, that `ask` has not yet returned.
        self._queued_count = 0
        self._loop: EvaluationLoop | None = None

    def ask(self, n: int = 1) -> pd.DataFrame:
        """Return the next points to evaluate.

        Parameters
        ----------
        n : int
            The maximum number of points to return.

        Returns
        -------
        DataFrame
            One row for each point and one column for each input. It has fewer than `n` rows, or none, while
            the optimizer needs the outputs of pending points. With nothing `pending`, no rows means that the
            optimizer has finished.
        """
        n, loop = validate_count("n", n), self._get_loop()
        while self._queued_count < n and len(points := loop.ask()):
            self._queued_count += len(points)
        points = self._queued_points[:n]
        self._queued_count -= len(points)
        return PointTable(self._space.add_derived_inputs(points).copy())

    def _get_loop(self) -> EvaluationLoop:
        """Return the loop, which is created once the initial evaluations are known."""
        if self._loop is None:
            initial_count = len(self._state.initial)
            problem = OptimizationProblem(
                self._goal, self._space, {}, self.seed, self._fixed_values, {}, initial_count, np.inf
            )
            strategy = VerifiedOptimizer(self._spec.optimizer, problem)
            self._loop = EvaluationLoop(strategy, self.total, self._state, prepare_points=self._round_points)
        self._loop.budget = self.total
        return self._loop

    def _round_points(self, points: Points) -> Points:
        """Return `points` with the values that a study would pass to its simulator."""
        return self._space.round_points(self._space.reset_inactive(self._space.cast_points(points)))

    @property
    def _returned_points(self) -> Points:
        return self._state.pending.iloc[: len(self._state.pending) - self._queued_count]

    @property
    def _queued_points(self) -> Points:
        return self._state.pending.iloc[len(self._state.pending) - self._queued_count :]

    def tell(self, points: PointsLike, outputs: TableLike) -> None:
        """Report the outputs of calls, in any order and any grouping.

        Points that were never asked for count too: before the first `ask` at no cost, and later towards
        `total`.

        Parameters
        ----------
        points : DataFrame, or anything else that `Result.predict` takes
            Rows from `ask`. With their index kept, they may hold the settings that were actually used.
        outputs : DataFrame, mapping of columns, list of mappings, or one number for each point
            As in `score`. NaN or None marks a failed call.
        """
        state, previous = self._state, self._state.dataset
        results = parse_observations(points, outputs, self._space, self._goal, previous.outputs.columns)
        numbers = match_pending_points(results.points, self._returned_points, previous.points, self._space)
        if not state.request_count:
            state.initial = (state.initial + results).assign_negative_index()
            self._loop = None
            return
        if (is_unsolicited := numbers == UNSOLICITED).any():
            numbers[is_unsolicited] = state.add_requests(results.points[is_unsolicited]).index
        state.add_results(results.with_index(numbers))
        state.results = _assign_replicate_metadata(state.results)

    @property
    def pending(self) -> pd.DataFrame:
        """The points that were asked for and not yet told."""
        return PointTable(self._space.add_derived_inputs(self._returned_points).copy())

    @property
    def calls(self) -> pd.DataFrame:
        """Every call that was told: its variables, and then its outputs."""
        dataset = self._state.dataset
        return pd.concat([dataset.points, dataset.outputs], axis=1)

    def _build_result(self) -> OptimizationResult | None:
        """Return the result of the calls, or None if none has given the goal's values."""
        dataset = mask_sentinels(self._state.dataset, placeholders_only=False)
        result = build_result(self._goal, self._space, {}, self._fixed_values, dataset)
        if dataset.outputs.notna().any(axis=None) and result.goal_values.is_finite.any():
            return result
        return None

    @property
    def best(self) -> dict[str, Any] | None:
        """As `Run.best`: its `point` and `outputs`, and whether it is `feasible`. None before any call."""
        if not (result := self._build_result()):
            return None
        call_count = len(self._state.results)
        return build_best_design(
            result, call_count, max(self.total - call_count, 0), result.analysis
        ).to_document()

    @property
    def front(self) -> pd.DataFrame | None:
        """As `Run.front`: with several objectives, the feasible calls that no other one dominates."""
        if self._goal.is_multi_objective and (result := self._build_result()) and result.analysis:
            return result.analysis[0]
        return None

    @property
    def fit(self) -> dict[str, Any] | None:
        """As `Run.fit`: with `match`, the misfit, each variable's interval, and what is inseparable."""
        if self._goal.match and (result := self._build_result()) and result.analysis:
            return result.analysis[1]
        return None

    @property
    def result(self) -> Result | None:
        """The scores that the calls support, which may be imprecise. None before two points succeed."""
        dataset = self._state.dataset
        if len(dataset.points[dataset.outputs.notna().any(axis=1)].drop_duplicates()) < 2:
            return None
        coverage = measure_coverage(self._space, dataset.points, len(self._state.results))
        unscored_rows = [*(coverage.clustered_rows or []), *np.flatnonzero(dataset.points.duplicated())]
        preprocessed = preprocess_dataset(
            self._space,
            dataset.points,
            dataset.outputs,
            seed=self.seed,
            is_observational=False,
            unscored_rows=unscored_rows,
            coverage_fraction=coverage.coverage_fraction,
        )
        result = Result.from_scorer(Scorer(preprocessed, AUTO, {}, std=True), None)
        dataset = mask_sentinels(dataset, placeholders_only=False)
        return replace(
            result, _predictor=result._predictor.condition_on_dataset(dataset, len(dataset), unscored_rows)
        )

    def save(self, path: str | Path) -> None:
        """Write a versioned file with no pickle in it, which `vitalfew.load` reads in any later version.

        It holds the calls and the pending points, and replaces an existing file at `path` atomically.
        """
        document = {
            "type": "optimizer",
            "space": dump_space(self._space),
            "optimize": self._spec.model_dump(mode="json"),
            "held": self._fixed_values,
            "total": self.total,
            "seed": self.seed,
            "asked_count": self._state.request_count,
            "queued": dump_table(self._queued_points),
            "pending": dump_table(self._returned_points),
            "calls": dump_dataset(self._state.results),
            "earlier": dump_dataset(self._state.initial),
            "strategy": self._state.strategy_state,
        }
        write_archive(path, document)

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """Rebuild an optimizer from the `document` that `save` wrote."""
        optimizer = cls.__new__(cls)
        optimizer._spec = OptimizeSpec.from_mapping(document["optimize"], "Optimizer")
        optimizer._space = load_space(document["space"])
        optimizer._goal = optimizer._spec.build_goal(optimizer._space.declarations)
        optimizer._fixed_values = document["held"]
        optimizer.total, optimizer.seed = document["total"], document["seed"]
        returned, queued = load_table(document["pending"]), load_table(document["queued"])
        optimizer._state = LoopState(
            initial=load_dataset(document["earlier"]),
            results=_assign_replicate_metadata(load_dataset(document["calls"])),
            pending=pd.concat([table for table in (returned, queued) if len(table)] or [returned]),
            request_count=document["asked_count"],
            strategy_state=document["strategy"],
        )
        optimizer._queued_count, optimizer._loop = len(queued), None
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        # A strategy may hold a coroutine. It is rebuilt from the state.
        return vars(self) | {"_loop": None}

    def __repr__(self) -> str:
        call_count, pending_count = len(self._state.results), len(self._returned_points)
        return f"Optimizer: {call_count:,} of {self.total:,} calls told, {pending_count:,} pending"


def _assign_replicate_metadata(dataset: Dataset) -> Dataset:
    """Return `dataset` with each repetition of a point numbered as a replicate."""
    indices = infer_replicate_indices(dataset.points)
    return replace(dataset, metadata=pd.DataFrame({REPLICATE: indices}, dataset.points.index, dtype=int))
