"""Changes to what a model reads without a plain `open`, and changes that must cost no call."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pandas as pd
import pytest

from vitalfew.provenance import snapshot
from vitalfew.provenance.labels import compute_content_hash
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import find_cached_run
from vitalfew.workflow.preflight import run_preflight_check

VARIABLES = "x1 = { range = [0, 1] }"
IMPORTS = "import glob, json, os, sqlite3\nmetal = 'al' + 'u'"
# Reads and writes through the C library, which raises no audit event.
NATIVE_IO = """
import ctypes
libc = ctypes.CDLL(None)
def read_native(path, default=None):
    descriptor, buffer = libc.open(path.encode(), os.O_RDONLY), ctypes.create_string_buffer(99)
    if descriptor < 0:
        return default
    libc.read(descriptor, buffer, 98), libc.close(descriptor)
    return float(buffer.value)
def write_native(path, value):
    descriptor, content = libc.creat(path.encode(), 0o644), str(value).encode()
    libc.write(descriptor, content, len(content)), libc.close(descriptor)
"""


def write_study(study, body, preamble="", budget=12):
    return study.write_model(body, "x1", f"{IMPORTS}\n{preamble}").write_study(
        f"budget = {budget}", VARIABLES
    )


def get_weight(study):
    """Return the w of y = w x1, from the result that `check` reports at x1 = 0.5."""
    return 2 * run_preflight_check(RunConfig(study.path))["outputs"]["y"]


def assert_no_calls(study, expected_weight):
    call_count = len(study.calls)
    assert get_weight(study) == expected_weight and len(study.calls) == call_count


def assert_changes_detected(study, set_weight, weights=(2, 3, 4, 2)):
    for weight in weights:
        set_weight(weight)
        assert get_weight(study) == weight
        assert_no_calls(study, weight)


def write_or_remove(path, weight):
    """The model's default weight is 2."""
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True) if weight == 2 else path.write_text(str(weight))


@pytest.mark.parametrize("directory", [".", "../data", "data"])
@pytest.mark.thorough(quick_cases=2)
def test_file_read_by_compiled_code_under_computed_name(study, directory):
    write_study(study, f"return read_native(f'{directory}/{{metal}}.h5') * x1", NATIVE_IO)
    assert_changes_detected(study, lambda weight: study.write(f"{directory}/alu.h5", str(weight)))


@pytest.mark.parametrize("path", ["f'{metal}.h5'", "os.path.join('data', metal)"])
def test_file_added_or_removed_under_computed_name(study, path):
    write_study(study, f"return read_native({path}, 2) * x1", NATIVE_IO)
    file = study.directory / ("data/alu" if "data" in path else "alu.h5")
    assert_changes_detected(study, lambda weight: write_or_remove(file, weight), (3, 2, 4))


def test_edited_parquet_file_replaces_every_result_of_a_run(study):
    write_study(study, "return pd.read_parquet(f'{metal}.parquet')['w'][0] * x1", "import pandas as pd")
    for weight in (2, 3):
        pd.DataFrame({"w": [weight]}).to_parquet(study.directory / "alu.parquet")
        assert find_cached_run(RunConfig(study.path)) is None
        table = study.run().table("evaluations")
        assert table["y"].tolist() == pytest.approx((weight * table["x1"]).tolist())
    assert find_cached_run(RunConfig(study.path))


def test_file_read_by_program_under_computed_name(study):
    script = f'awk -v x=$1 \'BEGIN {{ getline w < ("{study.directory}/al" "u.dat"); print "y =", w * x }}\''
    study.write("run.sh", script)
    outputs = "[outputs]\ny = { regex = 'y = (\\S+)' }"
    study.write_study("", VARIABLES, "", outputs, "command = ['sh', 'run.sh', '{{ x1 }}']")
    assert_changes_detected(study, lambda weight: study.write("alu.dat", str(weight)))


@pytest.mark.parametrize(
    ("arguments", "journal_mode"),
    [
        ("'file:p%20q.db?mode=ro', uri=True", "delete"),
        ("'p q.db'", "wal"),
        ("'file:p q.db', uri=True", "wal"),
    ],
)
def test_sqlite_update_is_detected(study, arguments, journal_mode):
    write_study(study, f"return sqlite3.connect({arguments}).execute('select w from t').fetchone()[0] * x1")
    with closing(sqlite3.connect(study.directory / "p q.db", autocommit=True)) as database:
        database.executescript(f"pragma journal_mode = {journal_mode}; create table t as select 0 as w")
        assert_changes_detected(study, lambda weight: database.execute(f"update t set w = {weight}"))
    # Closing the last connection moves the log's pages into the database.
    assert_no_calls(study, 2)


def test_database_hash_is_unchanged_by_checkpoint(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "p.db", autocommit=True)) as database:
        database.executescript("pragma journal_mode = wal; create table t as select 1 as w")
        first_hash = compute_content_hash(path)
        database.execute("insert into t values (zeroblob(100000))")
        second_hash = compute_content_hash(path)
    assert first_hash != second_hash == compute_content_hash(path)


@pytest.mark.parametrize(
    ("listing", "directory"),
    [
        ("glob.glob('*.csv', root_dir='data[1]')", "data[1]"),
        ("[name for name in os.listdir() if name.endswith('.csv')]", "."),
    ],
)
def test_directory_listing_is_detected(study, listing, directory):
    def set_file_count(count):
        for path in (study.directory / directory).glob("*.csv"):
            path.unlink()
        for index in range(count):
            study.write(f"{directory}/{index}.csv", "")

    write_study(study, f"return len({listing}) * x1")
    assert_changes_detected(study, set_file_count)


@pytest.mark.parametrize(
    "probe",
    [
        "pathlib.Path(f'{metal}.json').exists()",
        "os.access(f'{metal}.json', os.R_OK)",
        "os.path.isfile(os.path.join('..', metal))",
        "os.path.isdir(metal)",
    ],
)
@pytest.mark.thorough
def test_existence_probe_is_detected(study, probe):
    path = study.directory / ("alu" if "isdir" in probe else "../alu" if ".." in probe else "alu.json")
    create, remove = (path.mkdir, path.rmdir) if "isdir" in probe else (path.touch, path.unlink)
    write_study(study, f"return (3 if {probe} else 2) * x1")
    create()
    assert get_weight(study) == 3
    remove()
    assert get_weight(study) == 2
    create()
    assert_no_calls(study, 3)
    shutil.rmtree(study.store)
    remove()
    assert get_weight(study) == 2
    create()
    assert get_weight(study) == 3


def test_file_size_probe_is_detected(study):
    write_study(study, "return os.path.getsize(metal) * x1")
    assert_changes_detected(study, lambda weight: study.write("alu", "x" * weight))


def test_traced_stat_behaves_as_the_builtin(study):
    body = """
        class Accessor:
            stat = os.stat
        assert Accessor().stat(path='model.py').st_size and pickle.loads(pickle.dumps(os.stat)) is os.stat
        assert os.stat in os.supports_fd and 'dir_fd' in inspect.signature(os.stat).parameters
        return 2 * x1
    """
    assert get_weight(write_study(study, body, "import inspect, pickle")) == 2


SETTINGS = """
from pydantic_settings import BaseSettings
class Settings(BaseSettings, env_prefix={!r}):
    gain: float = 2
"""


@pytest.mark.parametrize(
    ("name", "expression", "preamble"),
    [
        ("SIM_GAIN", "Settings().gain", SETTINGS.format("sim_")),
        ("TEMP", "float(os.environ.get('TEMP', 2))", ""),
        ("LC_2", "sum(float(v) for k, v in os.environ.items() if k.startswith('LC_2')) or 2", ""),
        ("ALU_GAIN", "float(os.environ.copy().get(f'{metal.upper()}_GAIN', 2))", ""),
        ("GAIN", "SETTINGS.gain", SETTINGS.format("") + "SETTINGS = Settings()"),
    ],
    ids=["prefixed settings", "shell name", "items", "copy", "settings at import"],
)
@pytest.mark.thorough(quick_cases=2)
def test_environment_variable_is_detected(study, monkeypatch, name, expression, preamble):
    def set_weight(weight):
        monkeypatch.setenv(name, f"{weight}.000000")
        if weight == 2:
            monkeypatch.delenv(name)

    write_study(study, f"return ({expression}) * x1", preamble)
    assert_changes_detected(study, set_weight, (2, 3, 4))
    monkeypatch.setenv("UNRELATED_VARIABLE", "1")
    assert_no_calls(study, 4)
    assert not any(b"3.000000" in path.read_bytes() for path in study.store.rglob("*") if path.is_file())


WRITE_ONCE = {
    "probe": "if not os.path.exists(name): open(name, 'w').write('2')\nw = float(open(name).read())",
    "exception": "try: w = float(open(name).read())\nexcept OSError: w = 2; open(name, 'w').write('2')",
    "native read": "if not os.path.exists(name): open(name, 'w').write('2')\nw = read_native(name)",
    "native": "if read_native(name) is None: write_native(name, 2)\nw = read_native(name)",
}


@pytest.mark.parametrize("kind", WRITE_ONCE)
@pytest.mark.thorough(quick_cases=2)
def test_edit_of_file_that_model_wrote_once_is_detected(study, kind):
    body = f"name = f'{{metal}}.json'\n{WRITE_ONCE[kind]}\nreturn w * x1"
    write_study(study, body, NATIVE_IO if "native" in kind else "")
    path = study.directory / "alu.json"
    assert_changes_detected(study, lambda weight: write_or_remove(path, weight))


def test_edit_after_parallel_calls_wrote_file_once_is_detected(study):
    preamble = f"name = f'{{metal}}.json'\n{WRITE_ONCE['probe']}".replace(
        "open(name, 'w').write('2')",
        "open(f'{os.getpid()}', 'w').write('2'); os.replace(f'{os.getpid()}', name)",
    )
    study.write_model("return w * x1", "x1", f"{IMPORTS}\n{preamble}").write_study(
        "budget = 12", VARIABLES, "workers = 2"
    )
    study.run()
    assert find_cached_run(RunConfig(study.path))
    study.write("alu.json", "3")
    table = study.run().table("evaluations")
    assert table["y"].tolist() == pytest.approx((3 * table["x1"]).tolist())


def test_files_written_by_compiled_code_cost_no_call(study):
    body = """
        if not os.path.isdir('out'): os.mkdir('out')
        write_native(f'out/{x1}.h5', os.getpid()), write_native(f'{metal}.h5', os.urandom(4).hex())
        return 2 * x1
    """
    study.write("alu.h5", "from a call by hand")
    for remark in ("first", "edited"):
        write_study(study, body, f"{NATIVE_IO}# {remark}").run()
        assert find_cached_run(RunConfig(study.path))
    assert find_cached_run(RunConfig(write_study(study, body, f"{NATIVE_IO}# first").path))
    shutil.rmtree(study.directory / "out")
    (study.directory / "alu.h5").unlink()
    assert find_cached_run(RunConfig(study.path))


def test_unrelated_files_and_exports_cost_no_call(study, tmp_path):
    unrelated = ["notes.txt", "README.md", "run.log", "plot.py", ".git/index", ".alu.csv.swp", "alu.csv~"]
    for name in ["alu.csv", *unrelated]:
        study.write(name, "2")
    shutil.copy(write_study(study, "return read_native(f'{metal}.csv') * x1", NATIVE_IO).path, "other.toml")
    study.run()
    for name in [*unrelated, "result.json", "tables/scores.parquet"]:
        study.write(name, "changed")
    study.write("alu.csv", "2")
    for name in ("study.toml", "other.toml"):
        study.edit_file(name, "[variables]", "# A comment.\n[variables]")
    assert study.run_command("predict", "latest", "x1=0.3", "--to", "prediction.csv")[0] == 0
    assert find_cached_run(RunConfig(study.path))
    copy = shutil.copytree(
        study.directory, tmp_path / "copy" / study.directory.name, copy_function=shutil.copy
    )
    assert find_cached_run(RunConfig(copy))


def test_redirected_output_costs_no_call(study):
    study.write("alu.json", "2")
    write_study(study, "return read_native(f'{metal}.json') * x1", NATIVE_IO)
    with (study.directory / "result.json").open("w") as output:
        subprocess.run(
            [sys.executable, "-m", "vitalfew.cli", "check", "study.toml"], stdout=output, check=True
        )
    assert_no_calls(study, 2)


def test_harmless_edit_costs_check_calls_once(study):
    study.write("unused.h5", "1")
    first_run = write_study(study, "return 2 * x1", NATIVE_IO).run()
    study.write("unused.h5", "2")
    assert study.run().calls["reused"] == first_run.calls["new"]
    assert first_run.calls["new"] < len(study.calls) < 2 * first_run.calls["new"]
    assert find_cached_run(RunConfig(study.path))


def test_store_without_snapshot_costs_no_call_and_gains_one(study):
    study.write("alu.h5", "2")
    get_weight(write_study(study, "return read_native(f'{metal}.h5') * x1", NATIVE_IO))
    (snapshot_file,) = study.store.glob("calls/*/snapshot.json")
    snapshot_file.unlink()
    assert_no_calls(study, 2)
    study.write("alu.h5", "3")
    assert get_weight(study) == 3


def test_large_files_and_directories_bound_the_snapshot(study, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_DIRECTORY_ENTRIES", 10)
    monkeypatch.setattr(snapshot, "MAX_HASHED_BYTES", 0)
    write_study(study, "return read_native(f'{metal}.h5') * x1", NATIVE_IO)
    for name in ["alu.h5", *(f"archive/{index}.h5" for index in range(11))]:
        study.write(name, "2")
    (study.directory / "loop").symlink_to(study.directory)
    assert get_weight(study) == 2
    (study.directory / "archive/0.h5").unlink()
    assert_no_calls(study, 2)
    study.write("alu.h5", "3")
    assert get_weight(study) == 3
