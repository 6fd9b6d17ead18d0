"""`save` and `vitalfew.load`."""

import json
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import vitalfew
from tests.conftest import ROOT
from vitalfew import InputError, Optimizer, Regressor

VARIABLES = {
    "a": (0, 1),
    "n": {"range": (1, 5), "integer": True, "when": "a > 0.1"},
    "metal": ["steel", 2, True],
    "k": {"range": (0.1, 10), "log": True, "labels": ["top", "web"]},
    "load": {"distribution": stats.norm(10, 2), "role": "condition"},
    "twice": {"expression": "2 * a"},
}
DISTRIBUTIONS = {
    "frozen": stats.gamma(2, 1, scale=3),
    "normal": stats.Normal(mu=1, sigma=2),
    "uniform": stats.Uniform(a=1, b=4),
    "counts": stats.poisson(4),
    "listed": stats.rv_discrete(values=([1, 2.5, 7], [0.2, 0.5, 0.3])),
    "histogram": stats.rv_histogram(([1, 3], [0, 1, 2])),
}


def compute_outputs(points):
    return {
        "y": (points["a"] - 0.3) ** 2 + points["n"] + points["k[web]"],
        "curve": np.outer(points["a"], [1, 2]),
    }


def save_and_load(source, path):
    source.save(path)
    return vitalfew.load(path)


@pytest.fixture
def pickle_directory(tmp_path, monkeypatch):
    """Pickles of protocol 4 that commit 06602c1 wrote, and in expected.json the contents of their objects."""
    with tarfile.open(ROOT / "tests/data/pickles-06602c1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pickles"


def test_loaded_optimizer_requests_same_points_as_original(tmp_path):
    optimizer = Optimizer(VARIABLES, minimize="y", constraints=["curve <= 1", "a + n <= 5"], total=20)
    optimizer = save_and_load(optimizer, tmp_path / "saved")
    while len(points := optimizer.ask(3)):
        expected, optimizer = (
            pickle.loads(pickle.dumps(optimizer)),
            save_and_load(optimizer, tmp_path / "saved"),
        )
        for copy in (expected, optimizer):
            copy.tell(points, compute_outputs(points))
        assert repr(optimizer.calls.to_dict()) == repr(expected.calls.to_dict())
        assert repr(pickle.loads(pickle.dumps(optimizer)).ask(2).to_dict()) == repr(expected.ask(2).to_dict())
    assert len(optimizer.calls) >= 18
    assert optimizer.best == expected.best


def test_released_pickle_of_new_optimizer_behaves_as_new_one(pickle_directory):
    loaded = vitalfew.load(pickle_directory / "optimizer-new.pickle")
    expected = Optimizer(VARIABLES, minimize="y", constraints=["curve <= 1", "a + n <= 5"], total=20)
    while len(points := loaded.ask(3)):
        assert repr(points.to_dict()) == repr(expected.ask(3).to_dict())
        for optimizer in (loaded, expected):
            optimizer.tell(points, compute_outputs(points))
    assert len(loaded.calls) >= 18
    assert loaded.best == expected.best


def test_released_pickle_of_running_optimizer_keeps_calls_and_types(pickle_directory):
    optimizer = vitalfew.load(pickle_directory / "optimizer-running.pickle")
    expected = json.loads((pickle_directory / "expected.json").read_text())
    assert repr(optimizer.calls.to_dict("list")) == repr(expected["calls"])
    assert repr(optimizer.pending.to_dict("list")) == repr(expected["pending"])
    while len(points := optimizer.pending) or len(points := optimizer.ask(3)):
        optimizer.tell(points, compute_outputs(points))
    assert 18 <= len(optimizer.calls) <= 20


@pytest.mark.parametrize("file_name", ["saved", "distribution-{}.pickle"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distribution_object_keeps_its_quantiles(name, file_name, pickle_directory):
    original = Optimizer({"a": DISTRIBUTIONS[name]}, minimize="y")
    original.save(pickle_directory / "saved")
    actual, expected = (
        vitalfew.load(pickle_directory / file_name.format(name))._space["a"],
        original._space["a"],
    )
    probabilities = np.linspace(0.011, 0.991, 20)
    assert actual.compute_quantiles(probabilities) == pytest.approx(
        expected.compute_quantiles(probabilities), abs=1e-3
    )
    assert actual.nominal == pytest.approx(expected.nominal)
    assert actual.bounds == pytest.approx(expected.bounds) or name == "counts"


def test_calibration_keeps_its_measurements(tmp_path):
    optimizer = Optimizer({"a": (0, 1)}, match={"V": [0.3, np.nan, 0.9]}, noise={"V": 0.01}, total=12)
    while len(points := optimizer.ask()):
        optimizer.tell(points, {"V": np.outer(points["a"], [1, 2, 3])})
        optimizer = save_and_load(optimizer, tmp_path / "saved")
    assert optimizer.best["point"]["a"] == pytest.approx(0.3, abs=0.002)


def test_regressor_of_a_table_predicts_as_before(tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.random(25), "metal": rng.choice(["steel", "alu"], 25)})
    regressor = Regressor(seed=3).fit(x, np.sin(3 * x["a"]) + (x["metal"] == "alu"))
    loaded = save_and_load(regressor, tmp_path / "saved")
    assert loaded.predict(x) == pytest.approx(regressor.predict(x), abs=1e-9)
    assert loaded.feature_names_in_.tolist() == ["a", "metal"]
    assert save_and_load(Regressor(seed=3), tmp_path / "saved").get_params() == {"seed": 3}


def test_released_pickle_of_regressor_predicts_as_before(pickle_directory):
    expected = json.loads((pickle_directory / "expected.json").read_text())
    loaded = vitalfew.load(pickle_directory / "regressor.pickle")
    assert loaded.predict(pd.DataFrame(expected["inputs"])) == pytest.approx(
        expected["predictions"], abs=1e-9
    )
    assert loaded.feature_names_in_.tolist() == ["a", "metal"]
    assert vitalfew.load(pickle_directory / "regressor-unfitted.pickle").get_params() == {"seed": 3}


def test_regressor_of_a_run_keeps_the_optimizers_calls(study):
    study.write_model("return 1 + x1 + x2 - math.exp(-40 * x1) / 2", before="import math")
    goal = "[outputs]\ny = { transform = 'log' }\n[optimize]\nminimize = 'y'\nbudget = 12"
    run = study.write_study(rest=goal).run("optimize")
    loaded = save_and_load(run.surrogate(), study.directory / "saved")
    assert loaded.predict(pd.DataFrame([run.best["point"]])) == pytest.approx([0.5])


class FileCreator:
    """Unpickling it creates the file `created`. An optimizer among the released pickles holds one too."""

    def __reduce__(self):
        return open, ("created", "w")


def test_load_runs_no_code_from_a_pickle(pickle_directory, tmp_path):
    assert len(vitalfew.load(pickle_directory / "optimizer-with-code.pickle").ask()) == 1
    (tmp_path / "saved").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(InputError, match="another object"):
        vitalfew.load(tmp_path / "saved")
    assert not (tmp_path / "created").exists()


def test_load_names_what_is_wrong_with_a_file(tmp_path):
    path = tmp_path / "saved"
    with pytest.raises(InputError, match="no file"):
        vitalfew.load(path)
    Optimizer({"a": (0, 1)}, minimize="y").save(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        vitalfew.load(path)
    path.write_text("a,y\n1,2\n")
    with pytest.raises(InputError, match="neither a file that `save` wrote"):
        vitalfew.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("document.json", json.dumps({"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade vitalfew"):
        vitalfew.load(path)
