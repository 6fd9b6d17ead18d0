"""The source, replicate index, seed and role of a request reach the journal and a strategy's dataset."""

import tarfile
from collections import Counter
from contextlib import closing

import numpy as np
import pandas as pd

from tests.conftest import ROOT
from vitalfew.data.dataset import COST, REPLICATE, ROLE, SEED, SOURCE, Dataset
from vitalfew.data.requests import EvaluationRequest, Role
from vitalfew.evaluation.loop import run_strategy
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.store.store import Store
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext


def read_observations(store_directory):
    (directory,) = store_directory.glob("calls/*")
    journal = Journal(Store(store_directory), directory.name)
    journal.load_new_records()
    return journal.get_latest(journal.variable_sets[0])


def test_journal_keeps_seed_and_role_of_each_request(tmp_path):
    requests = [
        EvaluationRequest((0.5, "steel"), "model", role=Role.DESIGN),
        EvaluationRequest((0.5, "steel"), "model", 1, 2**40, Role.CONFIRMATION),
    ]
    record = JournalRecord.from_requests(["a", "metal"], requests, [1, 1], values={"y": [1.0, 2.0]})
    Journal(Store(tmp_path, create=True), "model").append(record)
    observations = read_observations(tmp_path)
    for request in requests:
        observation = observations[request.cache_key]
        assert (observation.seed, observation.role, observation.cost) == (request.seed, request.role, 1)


def test_each_stage_records_its_role(study):
    run = study.write_study(rest="[optimize]\nminimize = 'y'\nbudget = 6").run("optimize")
    roles = Counter(observation.role for observation in read_observations(study.store).values())
    assert roles == {
        Role.DESIGN: len(run.table("evaluations")),
        Role.CONFIRMATION: len(run.table("confirmation")),
        Role.OPTIMIZATION: len(study.calls) - len(run.table("evaluations")) - len(run.table("confirmation")),
    }
    study.write_study("budget = 50").run()
    assert sum(observation.role == Role.CHECK for observation in read_observations(study.store).values()) == 2


def test_store_format_1_has_unknown_roles(tmp_path):
    with tarfile.open(ROOT / "tests/data/store-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    observations = read_observations(tmp_path / ".vitalfew").values()
    assert {(observation.role, observation.seed) for observation in observations} == {(Role.UNKNOWN, None)}


class RecordingStrategy:
    """Requests a point, then its replicate and a perturbation, and keeps the last dataset that it saw."""

    def ask(self, dataset, pending, count):
        self.dataset, point = dataset, pd.DataFrame({"x1": [0.1], "x2": 0.5, "x3": 0.5})
        if len(dataset) == 1:
            return point
        if len(dataset) == 2:
            return pd.concat(
                [dataset.build_replicates([1]), point.assign(x2=0.9, **{ROLE: Role.PERTURBATION.value})]
            )
        return pending


def test_strategy_sees_metadata_of_every_evaluation(study):
    strategy = RecordingStrategy()
    with closing(StageContext.from_config(RunConfig(study.path))) as context:
        evaluator = context.evaluator
        evaluator.ensure_validated()
        point = {"x1": [0.2], "x2": [0.2], "x3": [0.2]}
        evaluator.journal.append(JournalRecord(point, [-1], values={"y": [0.6]}))
        imported = evaluator.replay_attempts(pd.DataFrame(point), [-1])
        run_strategy(
            evaluator,
            context.build_dataset,
            strategy,
            "Testing",
            5,
            role=Role.OPTIMIZATION,
            initial=imported,
            log_key="test",
        )
    dataset = strategy.dataset
    assert dataset.points.index.tolist() == [-1, 0, 1, 2]
    assert dataset.get_metadata(ROLE).tolist() == ["imported", "optimization", "optimization", "perturbation"]
    assert dataset.get_metadata(REPLICATE).tolist() == [0, 0, 1, 0]
    assert dataset.get_metadata(COST).tolist() == [0, 1, 1, 1]
    assert set(dataset.get_metadata(SOURCE)) == {evaluator.identity["id"]}
    assert set(dataset.get_metadata(SEED)) == {None}


def test_datasets_with_and_without_metadata_concatenate():
    points, outputs = pd.DataFrame({"a": [1.0]}), pd.DataFrame({"y": [2.0]})
    dataset = Dataset(points, outputs, pd.DataFrame({ROLE: [Role.IMPORTED.value]})) + Dataset(points, outputs)
    assert dataset.is_imported.tolist() == [True, False]
    assert np.array_equal(dataset.drop_superseded().is_imported, [False])
