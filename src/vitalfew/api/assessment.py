"""The screening chain in memory: validation and a selection from given rows, with no further evaluation."""

from dataclasses import replace
from functools import cached_property

import pandas as pd

from vitalfew.report.result import Result
from vitalfew.selection.verdict import Selection
from vitalfew.sensitivity.correlations import compute_correlations
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.study.schema import SelectionSpec, Study
from vitalfew.workflow.context import CompletedStage, RunEnvironment, StageContext
from vitalfew.workflow.graph import build_screening_stages
from vitalfew.workflow.runner import compute_stage, run_stages, select_required_stages


class Assessment:
    """The return value of `assess`. Each attribute is computed on first use, from surrogates fitted once.

    Attributes
    ----------
    result : Result
    selection : Selection
        The verdict, tested by cross-validation.
    error_ratio : DataFrame
        Variables by outputs. 1 means that predictions are as good without the variable.
    variability : DataFrame
        The index of variability of each output, as variables are added best first and worst first.
    coefficients : dict of DataFrame
        For each output, inputs by the five pairwise coefficients.

    Examples
    --------
    >>> design = vitalfew.sample({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, budget=20)
    >>> assessment = vitalfew.assess(design, {"y": design.points @ [2, 1, 0]})
    >>> (assessment.error_ratio["y"] > 2).to_dict()
    {'a': True, 'b': True, 'c': False}
    """

    def __init__(self, scorer: Scorer, spec: SelectionSpec, labels: list[str] | None = None) -> None:
        # The chain starts at the preprocessed rows, so its study needs neither a simulator nor a table.
        environment = RunEnvironment(Study.model_construct(name="assess", selection=spec))
        self._context = StageContext(environment, {"prepared": CompletedStage(result=scorer.dataset)})
        models = self._complete_stage("surrogate").models
        self.result = Result.from_scorer(scorer, labels, [model.output_group for model in models])
        self._context = self._context.with_stage("scores", CompletedStage(result=self.result))
        if scorer.technique.is_default and scorer.std and scorer.options == scorer.technique.options():
            self._context = replace(self._context, default_scores=self.result)

    def _complete_stage(self, name: str) -> StageContext:
        """Run the stage `name` and any missing dependency, and return the context that holds the results."""
        stages = select_required_stages(build_screening_stages(), name, self._context.stages)
        self._context = run_stages(self._context, stages, compute_stage)
        return self._context

    @cached_property
    def error_ratio(self) -> pd.DataFrame:
        return self._complete_stage("validation").error_ratio

    @cached_property
    def variability(self) -> pd.DataFrame:
        return self._complete_stage("variability").variability.table

    @cached_property
    def coefficients(self) -> dict[str, pd.DataFrame]:
        return {
            name: compute_correlations(dataset)
            for name, dataset in self._context.prepared.output_datasets.items()
        }

    @cached_property
    def selection(self) -> Selection:
        return self._complete_stage("selection").selection

    def __repr__(self) -> str:
        return f"{self.selection.headline}\n{self.result!r}"
