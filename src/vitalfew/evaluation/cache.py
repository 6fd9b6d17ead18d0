"""Lookup of a simulator's stored results by point. Nothing here evaluates the simulator."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import (
    COST,
    REPLICATE,
    ROLE,
    SEED,
    SOURCE,
    Points,
    assign_replicate_indices,
    get_replicate_indices,
)
from vitalfew.data.requests import PointKey
from vitalfew.problem.space import Space
from vitalfew.simulators.outputs import OutputReader
from vitalfew.store.files import hash_json
from vitalfew.store.journal import Journal, JournalRecord, Observation
from vitalfew.store.migrations import index_unrounded_keys, migrate_cache_key
from vitalfew.study.schema import ATTEMPT_COLUMN, Study
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import RunError, format_count


class EvaluationCache:
    """The observations in `journal` whose inputs are those of `space`, parsed as `study` specifies.

    Attributes
    ----------
    names : list of str
        The inputs' names as the simulator receives them, sorted, and so in the order of a cache key.
    observations : dict
        The latest observation by cache key. It grows as the journal does.
    reader : OutputReader
    """

    def __init__(self, study: Study, space: Space, journal: Journal) -> None:
        self.space, self.journal = space, journal
        self.reader = OutputReader(study, journal)
        self._simulator_names = space.declarations.simulator_names
        self._key_columns = sorted(self._simulator_names, key=self._simulator_names.__getitem__)
        self.names = [self._simulator_names[name] for name in self._key_columns]
        self.observations = journal.get_latest(self.names)

    def build_keys(self, inputs: pd.DataFrame, replicate_indices: Vector) -> list[PointKey]:
        """Return the cache key of each row of `inputs`, which includes the derived inputs."""
        columns = (inputs[name].tolist() for name in self._key_columns)
        return list(zip(*columns, replicate_indices.tolist(), strict=True))

    def build_points(self, keys: Sequence[PointKey]) -> Points:
        """Return the inputs and the replicate index of each of `keys` as a table."""
        table = pd.DataFrame(keys, columns=[*self._key_columns, REPLICATE])
        return table[[*self._simulator_names, REPLICATE]]

    def build_columns(self, inputs: pd.DataFrame) -> dict[str, list[Any]]:
        """Return `inputs` in the form of `JournalRecord.points`."""
        return {stored_name: inputs[name].tolist() for name, stored_name in self._simulator_names.items()}

    def resolve_cache_keys(
        self, points: Points, *, exact: bool = False, as_requested: bool = False
    ) -> tuple[pd.DataFrame, list[PointKey]]:
        """Return the inputs that the simulator receives for `points`, and their cache keys.

        Parameters
        ----------
        points : DataFrame
            The variables, and optionally the replicate indices.
        exact : bool
            Keep every digit. By default a point that the cache lacks is rounded to short decimals, and any
            stored point that rounds to the same values answers it.
        as_requested : bool
            Do not replace a point by the settings that a test rig actually used for it.
        """
        active_points = self.space.reset_inactive(self.space.cast_points(points))
        inputs, keys = self._resolve_requested_keys(active_points, get_replicate_indices(points), exact)
        actual_keys = {} if as_requested else self.get_actual_keys()
        if not actual_keys:
            return inputs, keys
        observations = self.observations
        keys = [
            actual_keys[key] if key not in observations and actual_keys.get(key) in observations else key
            for key in keys
        ]
        return self.space.add_derived_inputs(self.space.cast_points(self.build_points(keys))), keys

    def _resolve_requested_keys(
        self, points: Points, replicate_indices: Vector, exact: bool
    ) -> tuple[pd.DataFrame, list[PointKey]]:
        inputs = self.space.add_derived_inputs(points)
        keys = self.build_keys(inputs, replicate_indices)
        # A replicate keeps exactly the digits of the evaluation that it repeats.
        is_new = np.array([key not in self.observations for key in keys], bool) & (replicate_indices == 0)
        if exact or not is_new.any():
            return inputs, keys
        rounded_points = self.space.round_points(points)
        if not rounded_points.equals(points):
            points = pd.concat([points[~is_new], rounded_points[is_new]]).sort_index()
            inputs = self.space.add_derived_inputs(points)
            keys = self.build_keys(inputs, replicate_indices)
        return inputs, [
            key if key in self.observations else self._unrounded_keys.get(key, key) for key in keys
        ]

    @cached_property
    def _unrounded_keys(self) -> dict[PointKey, PointKey]:
        derived = self.space.declarations.derived
        variables = [None if name in derived else self.space[name] for name in self._key_columns]
        return index_unrounded_keys(self.observations, variables)

    def get_actual_keys(self) -> dict[PointKey, PointKey]:
        """Return, by the key of each point that a test rig missed, the key of the settings that it used."""
        pairs, input_count = self.journal.read_metadata(self._actual_keys_name) or (), len(self.names)
        return {
            migrate_cache_key(requested, input_count): migrate_cache_key(actual, input_count)
            for requested, actual in pairs
        }

    def set_actual_keys(self, actual_keys: dict[PointKey, PointKey]) -> None:
        self.journal.write_metadata(self._actual_keys_name, list(actual_keys.items()))

    @cached_property
    def _actual_keys_name(self) -> str:
        return f"instead-{hash_json(self.names)}"

    def contains_points(self, points: Points) -> Vector:
        """Return a mask of the rows of `points` that have a stored result."""
        return np.array([key in self.observations for key in self.resolve_cache_keys(points)[1]], bool)

    def get_records(self, keys: Sequence[PointKey]) -> list[JournalRecord]:
        """Return the distinct records that hold the latest results of `keys`."""
        return list(dict.fromkeys(self.observations[key].record for key in keys))

    def get_stored_points(self) -> Points:
        """Return the point and replicate index of every stored result in the space, the oldest first."""
        self.journal.load_new_records()
        keys = list(self.observations)
        points = self.build_points(keys)
        rows = np.flatnonzero(self.space.contains_points(points))
        points, indices = self.space.cast_points(points.iloc[rows]), get_replicate_indices(points)[rows]
        # The stored inactive and derived inputs must equal those that the current study gives.
        inputs = self.space.add_derived_inputs(self.space.reset_inactive(points))
        current_keys = self.build_keys(inputs, indices)
        is_current = np.array([key == keys[row] for key, row in zip(current_keys, rows, strict=True)], bool)
        return assign_replicate_indices(points, indices)[is_current]

    def get_finished(self, points: Points, running_keys: Collection[PointKey] = ()) -> pd.DataFrame:
        """Return the results of the rows of `points` that are stored and not running, under their index."""
        inputs, keys = self.resolve_cache_keys(points)
        rows = [row for row, key in enumerate(keys) if key in self.observations and key not in running_keys]
        if not rows:
            return inputs[:0]
        observations = [self.observations[keys[row]] for row in rows]
        table = self.reader.build_table(inputs.iloc[rows].reset_index(drop=True), observations)
        return table.set_axis(points.index[rows])

    def replay_attempts(self, points: Points, attempts: Sequence[int]) -> pd.DataFrame:
        """Return the results of the stored `attempts` at `points`. Raise `RunError` if any is missing."""
        self.journal.load_new_records()
        inputs, keys = self.resolve_cache_keys(points, as_requested=True)
        pairs = zip(keys, attempts, strict=True)
        observations = [self.journal.get_observation(self.names, key, attempt) for key, attempt in pairs]
        if missing_count := observations.count(None):
            raise RunError(
                f"The store lacks {format_count(missing_count, 'call')}, in {self.journal.directory}."
            )
        return self.reader.build_table(inputs, list(filter(None, observations)))

    def build_metadata(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `Dataset.metadata` for `table`, a table of results from this cache."""
        indices, attempts = get_replicate_indices(table), table[ATTEMPT_COLUMN].tolist()
        inputs = self.space.add_derived_inputs(self.space.cast_points(table))
        rows = []
        for key, attempt in zip(self.build_keys(inputs, indices), attempts, strict=True):
            # A cached table can outlive its journal lines. Its attempt number still shows an import.
            observation = self.journal.get_observation(self.names, key, attempt)
            observation = observation or Observation(JournalRecord({}, [attempt]), 0)
            rows.append(
                (self.journal.source, key[-1], observation.seed, observation.role.value, observation.cost)
            )
        return pd.DataFrame(rows, table.index, [SOURCE, REPLICATE, SEED, ROLE, COST])
