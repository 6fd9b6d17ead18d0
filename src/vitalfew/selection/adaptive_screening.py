"""The default screening strategy: a Latin hypercube, and then batches that target the uncertain variables.

In a hypercube, the model error of the strong variables masks the weak ones. A perturbation changes a group of
variables from an evaluated base point, and keeps the strong ones fixed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from math import ceil
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from vitalfew.data.dataset import ROLE, Dataset, Points
from vitalfew.data.requests import Role
from vitalfew.designs.perturbations import NO_BASE_INDEX
from vitalfew.problem.space import Space
from vitalfew.selection.value_of_information import ValueOfInformation
from vitalfew.sensitivity.fitting import fit_output
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.sensitivity.uncertainty import compute_fit_quality
from vitalfew.utils.arrays import Vector
from vitalfew.utils.progress import ComputationProgress, log_message
from vitalfew.utils.records import Document, StoredRecord

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class AdaptiveScreeningSettings:
    """Tuned constants. A saving is a value of information: the variables that perturbations may free."""

    # The share of the hypercube that precedes any perturbation.
    hypercube_share: float = 0.8
    # The smaller share that suffices for a saving this large. It is tried with over twice as many variables.
    early_hypercube_share: float = 0.5
    large_saving: int = 20
    # The minimum size of a later batch.
    min_batch_size: int = 6
    # Perturbations start for this saving, and this share of the variables that should be kept.
    min_initial_saving: float = 4.0
    min_initial_saving_share: float = 0.3
    # They continue for less, while each batch leaves under this ratio of the previous saving.
    min_saving: float = 1.0
    min_saving_share: float = 0.03
    max_saving_ratio: float = 0.72
    # They start only with this many evaluations per variable that should be kept, as few of those fit a
    # group.
    min_evaluations_per_kept: float = 2.2
    # None is needed if the errors of all the coefficients together are under this share of the tolerance.
    negligible_error_share: float = 0.25
    # The maximum share of a batch that splits the groups with an unexpected change.
    max_split_share: float = 0.35
    # A variable moves to this quantile or its complement. At a bound, a simulator may meet a thickness of 0.
    end_quantile: float = 0.01
    # If the models leave this share unexplained after the hypercube, variables are perturbed one at a time.
    max_unexplained: float = 0.85


SETTINGS = AdaptiveScreeningSettings()


class _Perturbation(NamedTuple):
    base_row: int
    # The variables that differ from the base point.
    values: dict[str, Any]


@dataclass
class AdaptiveScreeningState(StoredRecord):
    batch_count: int = 0
    perturbation_ids: list[int] = field(default_factory=list)
    # The total value of information before the last batch of perturbations.
    last_saving: float = 0.0
    format: int = CHECKPOINT_FORMAT

    SCHEMA: ClassVar = {
        "rounds": "batch_count",
        "steps": "perturbation_ids",
        "doubt": "last_saving",
        "format": "format",
    }


@dataclass(eq=False)
class AdaptiveScreening:
    space: Space
    # The hypercube. Its first `evaluated_count` points have results, and perturbations replace its last ones.
    points: Points
    evaluated_count: int
    # Returns the preprocessed rows and the relevant outputs, or None if too few evaluations succeeded.
    preprocess: Callable[[Dataset], tuple[PreprocessedDataset, Sequence[str]] | None]
    find_base_indices: Callable[[Points], Vector]
    tolerance: float
    max_batch_count: int
    workers: int
    # The number of first rows that are never perturbed, since confirmation starts from them.
    reserved_base_count: int
    # The evaluations that go to confirmation if there are perturbations.
    extra_confirmation_budget: int
    seed: int
    _state: AdaptiveScreeningState = field(default_factory=AdaptiveScreeningState)

    def get_state(self) -> Document:
        return self._state.to_document()

    def set_state(self, checkpoint: Document) -> None:
        if checkpoint.get("format") == CHECKPOINT_FORMAT:
            self._state = AdaptiveScreeningState.from_document(checkpoint)

    @property
    def perturbation_ids(self) -> list[int]:
        return self._state.perturbation_ids

    def ask(self, dataset: Dataset, pending: Points, count: int) -> Points:
        if len(pending):
            return pending[:0]
        hypercube = self.points.iloc[len(dataset) - len(self.perturbation_ids) :]
        if self.perturbation_ids:
            count -= self.extra_confirmation_budget
        is_wide = len(self.space.varying) > 2 * SETTINGS.large_saving
        share = SETTINGS.early_hypercube_share if is_wide else SETTINGS.hypercube_share
        new_count = self._round_up_to_workers(max(share * len(self.points) - self.evaluated_count, 0))
        first_size = self.evaluated_count + new_count - len(dataset)
        if self._state.batch_count or first_size <= 0:
            points = self._select_later_batch(dataset, hypercube[: max(count, 0)])
        else:
            points = hypercube[: first_size if count - first_size >= SETTINGS.min_batch_size else count]
        self._state.batch_count += 1
        return points

    def _round_up_to_workers(self, count: float) -> int:
        return self.workers * ceil(count / self.workers)

    def _select_later_batch(self, dataset: Dataset, hypercube: Points) -> Points:
        """Return perturbations, or points of `hypercube`, which has one row per remaining evaluation."""
        if not len(hypercube) or not (result := self.preprocess(dataset)):
            return hypercube
        preprocessed, outputs = result
        groups = [group for group in preprocessed.output_groups if set(group.outputs) & set(outputs)]
        components = [component for group in groups for component in group.components]
        if not components or any(part.perturbations.is_noisy(part.x, part.y_raw) for part in components):
            return hypercube
        names, has_started = preprocessed.varying.names, bool(self.perturbation_ids)
        with ComputationProgress("Choosing the next calls", "outputs", len(components)) as progress:
            information = ValueOfInformation.from_outputs(
                progress.track_items(components), names, len(preprocessed.perturbations), self.tolerance
            )
        remaining_batches = max(self.max_batch_count - self._state.batch_count, 1)
        budget = len(hypercube) if has_started else len(hypercube) - self.extra_confirmation_budget
        # A hypercube with fewer points than variables is of no use without perturbations.
        is_required = not has_started and len(preprocessed.row_indices) + len(hypercube) < len(names) + 2
        is_worthwhile = is_required or self._is_perturbation_worthwhile(information, budget)
        is_unexplained = False
        if not has_started and not is_required:
            is_unexplained = information.min_unexplained >= SETTINGS.max_unexplained
            if not (is_worthwhile or is_unexplained):
                return hypercube
            missing_count = self._round_up_to_workers(
                SETTINGS.hypercube_share * len(self.points) - len(dataset)
            )
            is_premature = is_unexplained or information.values.sum() < SETTINGS.large_saving
            if missing_count > 0 and is_premature and remaining_batches > 1:
                return hypercube[:missing_count]
            is_worthwhile, is_unexplained = self._assess_full_surrogates(
                components, is_worthwhile=is_worthwhile
            )

        rng = np.random.default_rng([self.seed, len(dataset)])
        usable_rows = np.sort(preprocessed.row_indices[np.isfinite(preprocessed.values).any(axis=1)])
        base_rows = rng.permutation(
            usable_rows[min(self.reserved_base_count, len(usable_rows) // 2) :]
        ).tolist()
        if is_unexplained:
            log_message("No surrogate explains the calls so far, so the rest perturb one variable at a time.")
            triples = zip(
                cycle(base_rows), cycle(rng.permutation(names).tolist()), hypercube.to_dict("records")
            )
            singles = (_Perturbation(row, {name: point[name]}) for row, name, point in triples)
            return self._build_batch(dataset, singles, base_rows[0], len(hypercube))
        if not is_worthwhile or budget <= 0:
            return hypercube
        batch_count = np.clip(budget // SETTINGS.min_batch_size, 1, remaining_batches)
        size = min(self._round_up_to_workers(budget / batch_count), budget)
        splits = islice(
            self._generate_splits(dataset, names, information, rng), int(SETTINGS.max_split_share * size)
        )
        new_groups = (
            self._perturb_to_far_ends(dataset, row, [names[index] for index in group], rng)
            for row, group in zip(cycle(base_rows), information.generate_groups(rng))
        )
        self._state.last_saving = saving = float(information.values.sum())
        log_message(f"Perturbing the uncertain variables, which may allow freezing about {saving:.0f} more.")
        return self._build_batch(dataset, chain(splits, new_groups), base_rows[0], size)

    def _is_perturbation_worthwhile(self, information: ValueOfInformation, budget: int) -> bool:
        if self._is_discrete:
            return False
        saving, kept_count = float(information.values.sum()), float(information.expected_costs.sum())
        if self.perturbation_ids:
            min_saving = max(SETTINGS.min_saving, SETTINGS.min_saving_share * kept_count)
            return min_saving <= saving <= SETTINGS.max_saving_ratio * self._state.last_saving
        min_saving = max(SETTINGS.min_initial_saving, SETTINGS.min_initial_saving_share * kept_count)
        return saving >= min_saving and budget >= SETTINGS.min_evaluations_per_kept * kept_count

    @property
    def _is_discrete(self) -> bool:
        return all(variable.is_discrete for variable in self.space.varying)

    def _assess_full_surrogates(
        self, components: list[OutputDataset], *, is_worthwhile: bool
    ) -> tuple[bool, bool]:
        """Return whether perturbations are still worthwhile, and whether no surrogate explains any output.

        The full surrogate fits an analytic function far better than the quick model of `ValueOfInformation`.
        """
        is_unexplained, is_uncertain = True, False
        for component in components:
            unexplained, is_detected = compute_fit_quality(fit_output(component))
            if is_detected and unexplained < SETTINGS.max_unexplained:
                is_unexplained = False
            coefficient_error = unexplained * len(component.names) / len(component.y_raw)
            if coefficient_error > SETTINGS.negligible_error_share * self.tolerance:
                is_uncertain = True
            if not is_unexplained and (is_uncertain or not is_worthwhile):
                break
        return is_worthwhile and is_uncertain, is_unexplained

    def _perturb_to_far_ends(
        self, dataset: Dataset, base_row: int, names: list[str], rng: np.random.Generator
    ) -> _Perturbation:
        """Move each of `names` to the end of its range farther from the base, or to another choice."""
        quantiles, values = np.array([SETTINGS.end_quantile, 0.5, 1 - SETTINGS.end_quantile]), {}
        for name in names:
            variable, value = self.space[name], dataset.points[name].iloc[base_row]
            if variable.choices:
                alternatives = [choice for choice in variable.choices if choice != value]
                values[name] = alternatives[rng.integers(len(alternatives))]
            else:
                low, median, high = variable.compute_quantiles(quantiles).tolist()
                values[name] = low if value > median or value == high else high
        return _Perturbation(base_row, values)

    def _generate_splits(
        self, dataset: Dataset, names: list[str], information: ValueOfInformation, rng: np.random.Generator
    ) -> Iterator[_Perturbation]:
        """Yield halves of the groups with unexpected changes, from the same base, where the effect occurs."""
        bases = self.find_base_indices(dataset.to_frame())
        values, rows = dataset.points[names].to_numpy(object), np.flatnonzero(bases != NO_BASE_INDEX)
        is_changed, changes = values[rows] != values[bases[rows]], information.unexpected_changes
        for index in np.argsort(-changes, kind="stable")[: np.count_nonzero(changes)]:
            row = rows[index]
            is_subset = (bases[rows] == bases[row]) & ~(is_changed & ~is_changed[index]).any(axis=1)
            # A group that contains another perturbation has been split already.
            if is_subset.sum() == 1:
                for half in information.split_group(np.flatnonzero(is_changed[index]), rng):
                    yield _Perturbation(
                        int(bases[row]), {names[column]: values[row, column] for column in half}
                    )

    def _build_batch(
        self, dataset: Dataset, perturbations: Iterator[_Perturbation], replicate_row: int, count: int
    ) -> Points:
        """Return `count` points. The first batch begins with a replicate, to detect noise."""
        tables = []
        if not self.perturbation_ids and not self._is_discrete:
            tables.append(dataset.build_replicates([replicate_row]))
        records = [
            dataset.points.iloc[[row]].to_dict("records")[0] | values
            for row, values in islice(perturbations, count - len(tables))
        ]
        if records:
            tables.append(
                self.space.project_to_feasible(self.space.cast_points(pd.DataFrame(records, dtype=object)))
            )
        points = pd.concat(tables, ignore_index=True)
        # pandas warns if `assign` adds a column to a table of many variables.
        points = pd.concat([points, pd.Series(Role.PERTURBATION.value, points.index, name=ROLE)], axis=1)
        first_id = int((dataset.points.index >= 0).sum())
        self.perturbation_ids.extend(range(first_id, first_id + len(points)))
        return points
