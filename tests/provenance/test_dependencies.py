"""The dependencies that tracing detects, and the changes that cost no call."""

import hashlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading

import pandas as pd
import pytest

from tests.conftest import needs_program, wait_until
from vitalfew import RunError
from vitalfew.evaluation.drift import DRIFT_SETTINGS
from vitalfew.evaluation.revalidation import CHANGE_CHECK_COUNT, ROUTINE_CHECK_COUNT
from vitalfew.provenance.accesses import EVENTS_FILE
from vitalfew.provenance.observer import AccessObserver
from vitalfew.provenance.static_references import scan_command
from vitalfew.provenance.tracer import get_file_signature
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import execute_run, find_cached_run
from vitalfew.workflow.preflight import run_preflight_check
from vitalfew.workflow.runner import run_cached_stage

X1_VARIABLE = "x1 = { range = [0, 1] }"
Y_OUTPUT = r"[outputs]" + "\n" + r"y = { regex = 'y = (\S+)' }"
IMPORTS = "import ctypes, glob, json, os, shutil, sqlite3, subprocess, sys, tempfile"


def write_function_study(study, body, before="", top="budget = 12", blackbox=""):
    return study.write_model(body, "x1", f"{IMPORTS}\n{before}").write_study(top, X1_VARIABLE, blackbox)


def write_program_study(study, words, top="budget = 12", blackbox=""):
    return study.write_study(top, X1_VARIABLE, blackbox, Y_OUTPUT, f"command = {[*words, '{{ x1 }}']}")


def run_check(study):
    """Return the weight that a call at x1 = 0.5 shows, whether that call was reused, and the notices."""
    result = run_preflight_check(RunConfig(study.path))
    return 2 * result["outputs"]["y"], result["reused"], " ".join(result["notices"])


def assert_dependency_tracked(study, set_weight, name):
    """`set_weight(w)` makes the black box y = w x1. A change must be reported under `name`."""
    set_weight(2)
    assert run_check(study) == (2, False, "") and run_check(study) == (2, True, "")
    set_weight(3)
    weight, reused, notices = run_check(study)
    assert (weight, reused) == (3, False) and name in notices
    set_weight(2)
    assert run_check(study)[:2] == (2, True)


@pytest.mark.parametrize(
    ("before", "weight"),
    [
        ("", "json.load(open('data/k.json'))"),
        ("K = float(pathlib.Path(__file__).with_name('data').joinpath('k.json').read_text())", "K"),
        ("import numpy", "numpy.loadtxt('data/k.json')"),
        ("", "float(open('data/k.json', 'r+').read())"),
        ("", "float(subprocess.check_output(['cat', os.path.join('data', 'k.' + 'json')]))"),
        ("", "float(subprocess.check_output('cd data && cat k.json', shell=True))"),
        (
            "from concurrent.futures import ThreadPoolExecutor",
            "float(ThreadPoolExecutor().submit(open, 'data/k.json').result().read())",
        ),
        (
            "import multiprocessing\ndef read(): return float(open('data/k.json').read())",
            "multiprocessing.get_context('fork').Pool(1).apply(read)",
        ),
    ],
)
def test_file_read_by_function_is_tracked(study, before, weight):
    write_function_study(study, f"return {weight} * x1", before)
    assert_dependency_tracked(study, lambda w: study.write("data/k.json", str(w)), "data/k.json")


def test_changed_file_is_reported_and_invalidates_calls(study):
    study.write("k.json", "2")
    first = write_function_study(study, "return json.load(open('k.json')) * x1").run()
    assert "seen to use: file k.json" in study.capsys.readouterr().err and not first.manifest["notices"]
    assert "file k.json" in study.run_command("show")[1] and find_cached_run(RunConfig(study.path))
    study.write("k.json", "3")
    assert find_cached_run(RunConfig(study.path)) is None
    second = study.run()
    table = second.table("evaluations")
    assert second.calls["reused"] == 0 and table["y"].tolist() == pytest.approx((3 * table["x1"]).tolist())
    assert "unused: file k.json." in second.summary()["warnings"][0]
    assert "file k.json" in study.run_command("diff", first.id, second.id)[1]


def test_declaring_or_undeclaring_traced_file_costs_no_call(study):
    study.write("k.json", "2")
    for settings in (["", "files = 'k.json'"], ["files = 'k.json'", ""]):
        shutil.rmtree(study.store, ignore_errors=True)
        result = [
            run_check(write_function_study(study, "return json.load(open('k.json')) * x1", blackbox=setting))
            for setting in settings
        ]
        assert result == [(2, False, ""), (2, True, "")]
    study.write("k.json", "3")
    assert run_check(study)[0] == 3


def test_missing_file_is_tracked(study):
    write_function_study(study, "try: return float(open('extra').read()) * x1\nexcept OSError: return 2 * x1")
    extra = study.directory / "extra"
    assert_dependency_tracked(
        study, lambda w: extra.write_text("3") if w == 3 else extra.unlink(True), "file extra"
    )


@pytest.mark.parametrize(
    "cases", ["glob.glob('cases/*.csv')", "os.listdir('cases')", "[*pathlib.Path('cases').iterdir()]"]
)
def test_directory_listing_is_tracked(study, cases):
    write_function_study(study, f"return len({cases}) * x1")

    def set_weight(count):
        shutil.rmtree(study.directory / "cases", ignore_errors=True)
        for number in range(count):
            study.write(f"cases/{number}.csv", "")

    assert_dependency_tracked(study, set_weight, "listing cases/*")


def test_database_is_tracked(study):
    def set_weight(w):
        (study.directory / "k.db").unlink(True)
        with sqlite3.connect(study.directory / "k.db") as database:
            database.execute(f"create table t as select {w}")

    write_function_study(
        study, "return sqlite3.connect('k.db').execute('select * from t').fetchone()[0] * x1"
    )
    assert_dependency_tracked(study, set_weight, "k.db")


@pytest.mark.parametrize(
    "weight",
    [
        "os.environ['SIM_W']",
        "os.getenv('SIM_W')",
        "os.path.expandvars('$SIM_W')",
        "dict(os.environ)['SIM_W']",
    ],
)
def test_environment_variable_is_tracked_without_storing_its_value(study, monkeypatch, weight):
    write_function_study(study, f"return float({weight}[0]) * x1")
    assert_dependency_tracked(
        study, lambda w: monkeypatch.setenv("SIM_W", f"{w}-secret"), "environment SIM_W"
    )
    study.run()
    stored = b"".join(path.read_bytes() for path in study.store.rglob("*") if path.is_file())
    assert b"SIM_W" in stored and b"-secret" not in stored
    assert hashlib.sha256(b"2-secret").hexdigest().encode()[:16] not in stored


def compile_c(directory, output, source, *options):
    (directory / "source.c").write_text(source)
    subprocess.run(["gcc", "source.c", "-o", output, *options], cwd=directory, check=True)


@needs_program("gcc")
@pytest.mark.parametrize("how", ["loaded", "loaded through another", "linked by a program"])
def test_rebuilt_library_is_tracked(study, how):
    def set_weight(w):
        compile_c(study.directory, "libw.so", f"int w() {{ return {w}; }}", "-shared", "-fPIC")

    set_weight(2)
    linking = ["-L.", "-lw", "-Wl,-rpath,$ORIGIN"]
    if how == "linked by a program":
        main = 'int w(); int main(int n, char **words) { printf("y = %g", w() * atof(words[1])); }'
        compile_c(study.directory, "a.out", f"#include <stdio.h>\n#include <stdlib.h>\n{main}", *linking)
        write_program_study(study, ["nice", str(study.directory / "a.out")])
    else:
        compile_c(
            study.directory, "libv.so", "int w(); int v() { return w(); }", "-shared", "-fPIC", *linking
        )
        write_function_study(
            study, "return ctypes.CDLL('./lib{0}.so').{0}() * x1".format("w" if how == "loaded" else "v")
        )
    assert_dependency_tracked(study, set_weight, "libw.so")


def test_file_read_by_compiled_code_is_validated_by_check_calls(study):
    write_function_study(
        study, "return pq.read_table('k.parquet')['w'][0].as_py() * x1", "import pyarrow.parquet as pq"
    )

    def set_weight(w):
        pd.DataFrame({"w": [w]}).to_parquet(study.directory / "k.parquet")

    assert_dependency_tracked(study, set_weight, "k.parquet")


@pytest.mark.parametrize("words", [["./sim.py"], [sys.executable, "sim.py"], ["sh", "wrap.sh"]])
def test_imports_of_python_script_are_tracked(study, tmp_path, words):
    (library := tmp_path / "library").mkdir()
    script = f"""\
        #!{sys.executable} -B
        import sys
        sys.path.append({str(tmp_path)!r} + '/lib' + 'rary')
        sys.dont_write_bytecode = True
        from weights import W
        print('y =', W * float(sys.argv[1]))
    """
    study.write("sim.py", script).chmod(0o755)
    study.write("wrap.sh", f'"{study.directory}/sim.py" "$1"')
    assert_dependency_tracked(
        write_program_study(study, words),
        lambda w: (library / "weights.py").write_text(f"W = {w}"),
        "weights.py",
    )


def test_tracer_runs_existing_sitecustomize(study, monkeypatch):
    study.write("site/sitecustomize.py", "import builtins\nbuiltins.W = 2")
    monkeypatch.setenv(
        "PYTHONPATH", str(study.directory / "site"), os.pathsep if "PYTHONPATH" in os.environ else None
    )
    assert (
        run_check(
            write_program_study(
                study, [sys.executable, "-c", "import sys; print('y =', W * float(sys.argv[1]))"]
            )
        )[0]
        == 2
    )


@pytest.mark.parametrize(
    "script",
    [
        'w=$(cat "FOLDER/k.txt")',
        '. "FOLDER/k.sh"',
        'cd "FOLDER"; w=`cat k.txt`',
        'data="FOLDER"\nread w < "$data/k.txt"',
        "w=$SIM_W",
        "w=$(weigh)",
        "cat > deck <<END\nit's $SIM_W\nEND\nw=$(cut -c 6- deck)",
    ],
)
def test_references_of_shell_script_are_tracked(study, monkeypatch, script):
    def set_weight(w):
        monkeypatch.setenv("SIM_W", str(w))
        for name, text in {"k.txt": f"{w}\n", "k.sh": f"w={w}", "weigh": f"#!/bin/sh\necho {w}"}.items():
            study.write(name, text).chmod(0o755)

    monkeypatch.setenv("PATH", str(study.directory), os.pathsep)
    study.write(
        "run.sh",
        script.replace("FOLDER", str(study.directory)) + '\nawk "BEGIN { print \\"y =\\", $w * $1 }"',
    )
    assert_dependency_tracked(write_program_study(study, ["sh", "run.sh"]), set_weight, "")


@pytest.mark.parametrize("word", ["--data=FOLDER/k", "-dFOLDER/k", "FOLDER"])
def test_path_in_argument_is_tracked(study, tmp_path, word):
    (directory := tmp_path / "data").mkdir()
    study.write("run.awk", f'BEGIN {{ getline w < ("{tmp_path}/d" "ata/k"); print "y =", w * ARGV[2] }}')
    write_program_study(study, ["awk", "-f", "run.awk", "--", word.replace("FOLDER", str(directory))])
    assert_dependency_tracked(study, lambda w: (directory / "k").write_text(str(w)), "data/k")


@needs_program("ngspice")
def test_includes_of_input_deck_are_tracked(study, tmp_path):
    (tmp_path / "outer.lib").write_text(".include inner.lib\n")
    notes = tmp_path / "notes.txt"
    notes.write_text("")
    deck = f"title\n* See {notes}\n.include {tmp_path}/outer.lib\nI1 0 a {{{{ x1 }}}}\n"
    study.write("deck.tmpl", deck + ".control\nop\nlet y = v(a)\nprint y\nquit\n.endc\n.end\n")
    study.write_study(
        "",
        X1_VARIABLE,
        "templates = { 'deck.cir' = 'deck.tmpl' }",
        Y_OUTPUT,
        "command = ['ngspice', '-b', 'deck.cir']",
    )
    assert_dependency_tracked(
        study, lambda w: (tmp_path / "inner.lib").write_text(f"R1 a 0 {w}\n"), "inner.lib"
    )
    notes.write_text("A comment names this file.")
    assert run_check(study)[1:] == (True, "")


READ_STATEMENT = "w = float(open('own').read())"
HARMLESS_BODIES = {
    "cache": f"if not os.path.exists('own'): open('own', 'w').write('2')\n{READ_STATEMENT}",
    "missed cache": f"try: {READ_STATEMENT}\nexcept OSError: open('own', 'w').write('2')",
    "renamed into place": f"open('new', 'w').write('2'); os.replace('new', 'own'); {READ_STATEMENT}",
    "a program's cache": f"os.system('test -e own || echo 2 > own'); {READ_STATEMENT}",
    "a program's result": f"subprocess.run(['sh', '-c', 'echo 2 | dd of=$0', 'own']); {READ_STATEMENT}",
    "a named log": "subprocess.run(['sh', '-c', 'echo more >> $0', 'own'])",
    "a database": "sqlite3.connect('own.db').execute(f'create table t{os.urandom(9).hex()} (x)')",
    "temporary files": "t = tempfile.mkdtemp(dir='..'); os.system(f'echo 2 > {t}/w'); open(f'{t}/w').read()",
    "a folder of runs": "os.makedirs('runs', 0o777, True); open('runs/%d' % len(os.listdir('runs')), 'w')",
    "the shell": "[os.getenv(name) for name in ('PWD', 'TERM', 'SHLVL', 'SSH_TTY', 'OMP_NUM_THREADS')]",
    "a copied environment": "os.environ.copy(), {**os.environ}, [*os.environ.items()]; os.listdir('.')",
    "libraries": "import matplotlib.pyplot, platform; platform.platform()",
}


@pytest.mark.parametrize("name", HARMLESS_BODIES)
@pytest.mark.thorough(quick_cases=4)
def test_written_files_and_session_variables_cost_no_call(study, monkeypatch, name):
    if name in ("a program's result", "a named log"):
        study.write("own", "2")
    write_function_study(study, f"{HARMLESS_BODIES[name]}\nreturn x1")
    first = study.run()
    assert not first.manifest["notices"] and len(study.calls) == first.calls["new"]
    assert [label for label in first.manifest["identity"]["parts"] if label.startswith(("file", "env"))] == []
    for variable in ("PWD", "TERM", "SHLVL", "SSH_TTY", "OMP_NUM_THREADS", "UNRELATED"):
        monkeypatch.setenv(variable, "7")
    for file in ("notes.txt", "runs/other"):
        study.write(file, "changed")
    assert find_cached_run(RunConfig(study.path))
    for file in ("own", "own.db"):
        study.write(file, "changed")
    # An edit may change results only where calls read the file before they write it.
    assert bool(find_cached_run(RunConfig(study.path))) == ("cache" not in name and name != "a database")
    for file in ("own", "own.db"):
        (study.directory / file).unlink()
    assert find_cached_run(RunConfig(study.path))


def test_unread_reference_costs_no_call_unless_file_is_created(study):
    study.write("notes.txt", "")
    body = "'notes.txt'.upper()\nreturn (3 if pathlib.Path('heavy.flag').exists() else 2) * x1"
    run_check(study.write_model(body, "x1").write_study(variables=X1_VARIABLE))
    study.write("notes.txt", "edited")
    assert run_check(study) == (2, True, "") and len(study.calls) == 1
    study.write("heavy.flag", "")
    assert run_check(study)[0] == 3


def test_scan_command_accepts_arbitrary_text(tmp_path):
    rng = random.Random(0)
    pieces = [
        *"\"'`$(){}<>|&;#\\\n /~=*\0é",
        "<<E\n",
        "E\n",
        "cd ",
        "sh -c ",
        "$NO_SUCH_VARIABLE",
        "include ",
        "a" * 300,
        "x.sh",
    ]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randrange(60)))
        (tmp_path / "x.sh").write_text(text.replace("\0", ""))
        (tmp_path / "deck").write_text(" " * 5000 + text)
        paths = scan_command(["sh", "x.sh", text], [tmp_path / "deck"], tmp_path).paths
        assert shutil.which("sh") in paths and all(map(os.path.isfile, paths))


def test_clearing_a_cache_that_an_earlier_model_wrote_costs_no_call(study):
    for remark in ("first", "edited"):
        run_check(write_function_study(study, f"{HARMLESS_BODIES['cache']}\nreturn w * x1  # {remark}"))
    (study.directory / "own").unlink()
    assert run_check(study) == (2, True, "")


def test_clearing_a_cache_from_before_the_first_call_costs_no_call(study):
    cache = study.write("mesh_cache/own", "2")
    run_check(
        write_function_study(
            study, f"{HARMLESS_BODIES['cache']}\nreturn w * x1".replace("own", "mesh_cache/own")
        )
    )
    cache.unlink()
    assert run_check(study) == (2, True, "")


@pytest.mark.parametrize(("setting", "weight"), [("os.environ['SIM_W'] = '2'", 2), ("load_defaults()", 3)])
def test_variable_set_by_model_is_tracked_only_if_overridable(study, monkeypatch, setting, weight):
    before = "def load_defaults(): os.environ.update({'SIM_W': '2'} | os.environ.copy())"
    run_check(write_function_study(study, f"{setting}\nreturn float(os.environ['SIM_W']) * x1", before))
    monkeypatch.setenv("SIM_W", "3")
    result, _, notices = run_check(study)
    assert result == weight and bool(notices) == (weight == 3)


def test_renewed_credential_costs_only_check_calls(study, monkeypatch):
    write_function_study(study, "os.environ['SOLVER_TOKEN']\nreturn 2 * x1")
    for token in ("old", "new", "new"):
        monkeypatch.setenv("SOLVER_TOKEN", token)
        run = study.run()
    assert len(study.calls) == run.calls["reused"] + CHANGE_CHECK_COUNT


def write_study_edited_during_call(study, number):
    """The user saves k.json while that call runs, after the call has read it."""

    def edit_weight():
        wait_until((study.directory / "waiting").exists)
        study.write("k.json", "3")
        (study.directory / "waiting").rmdir()

    study.write("k.json", "2")
    body = f"""
        w = json.load(open('k.json'))
        if len(open('calls.log').readlines()) == {number}:
            os.mkdir('waiting')
            while os.path.exists('waiting'): pass
        return w * x1
    """
    threading.Thread(target=edit_weight).start()
    return write_function_study(study, body)


def test_edit_during_run_stops_it_and_keeps_valid_calls(study):
    with pytest.raises(RunError, match=r"file k\.json changed during the run"):
        write_study_edited_during_call(study, 5).run()
    study.write("k.json", "2")
    run = study.run()
    table = run.table("evaluations")
    assert run.calls["reused"] == 4 and table["y"].tolist() == pytest.approx((2 * table["x1"]).tolist())


def test_edit_during_first_call_is_not_attributed_to_model(study):
    table = write_study_edited_during_call(study, 1).run().table("evaluations")
    assert table["y"].tolist() == pytest.approx((3 * table["x1"]).tolist())
    study.write("k.json", "4")
    assert run_check(study)[0] == 4


def test_edit_just_before_call_is_not_attributed_to_model(study, tmp_path):
    job = RunConfig(study.path).blackbox.job
    for number in range(20):
        (scratch := tmp_path / "scratch" / str(number)).mkdir(parents=True)
        file, observer = (
            study.write("k.json", str(number)),
            AccessObserver(job.directory, scratch, job.polled_paths),
        )
        observer.begin_call()
        (scratch / EVENTS_FILE).write_text(f"{('read', str(file), get_file_signature(file), 'user')}\n")
        accesses = observer.end_call(os.getpid())
        assert "file k.json" in accesses.confirmed and not accesses.modified_before_read


def test_runs_from_two_shells_that_start_together_do_not_mix_their_calls(study, monkeypatch):
    delayed_config = RunConfig(
        write_function_study(study, "return float(os.environ['SIM_' + 'W']) * x1").path
    )
    monkeypatch.setenv("SIM_W", "2")
    assert delayed_config.fingerprint["id"] == study.run().manifest["identity"]["id"]
    monkeypatch.setenv("SIM_W", "3")
    table = execute_run(delayed_config, run_cached_stage).table("evaluations")
    assert table["y"].tolist() == pytest.approx((3 * table["x1"]).tolist())


def test_project_moved_with_its_data_keeps_calls(study, tmp_path):
    write_function_study(study, "return float(open('../data/k.txt').read()) * x1")
    study.write("../data/k.txt", "2")
    run_check(study)
    (moved := tmp_path / "moved").mkdir()
    for directory in (study.directory, tmp_path / "data"):
        directory.rename(moved / directory.name)
    study.path = moved / study.directory.name / "study.toml"
    assert run_check(study) == (2, True, "")
    (moved / "data/k.txt").write_text("3")
    assert run_check(study)[0] == 3


def test_with_a_version_changes_are_named_and_cost_only_check_calls(study):
    study.write("k.json", "2")
    assert (
        not write_function_study(study, "return json.load(open('k.json')) * x1", blackbox="version = 1")
        .run()
        .manifest["notices"]
    )
    study.write("k.json", "2.0")
    study.edit_file("model.py", "* x1", "* x1 + 0")
    run = study.run()
    assert (
        run.calls["new"] == 0 and "version 1: module model.py and file k.json" in run.summary()["warnings"][0]
    )


def write_untraceable_study(study, tmp_path, budget, blackbox="", noise="0"):
    """Write a program whose weight is in a file that no scan can find."""
    script = f"""
        echo "$1" >> "{study.directory}/calls.log"
        awk -v x="$1" -v seed="$(wc -l < "{study.directory}/calls.log")" 'BEGIN {{
            getline w < ("{tmp_path}" "/" "weight"); srand(seed); printf "y = %.15g", w * x + {noise} }}'
    """
    study.write("run.sh", script)
    return write_program_study(study, ["sh", "run.sh"], f"budget = {budget}", blackbox)


def test_extended_run_of_program_starts_with_check_calls(study, tmp_path):
    def run_with_weight(budget, weight):
        (tmp_path / "weight").write_text(str(weight))
        before, run = len(study.calls), write_untraceable_study(study, tmp_path, budget).run()
        table = run.table("evaluations")
        assert table["y"].tolist() == pytest.approx((weight * table["x1"]).tolist())
        return len(study.calls) - before - run.calls["new"], run.calls["reused"], run.manifest["notices"]

    assert run_with_weight(12, 2) == (0, 0, []) and run_with_weight(12, 2) == (0, 8, [])
    assert run_with_weight(16, 2) == (ROUTINE_CHECK_COUNT, 8, [])
    repeats, reused, (notice,) = run_with_weight(20, 3)
    assert repeats <= DRIFT_SETTINGS.min_ties and reused == 0 and "in a repeated call, y was" in notice
    assert run_with_weight(24, 2)[1] == 12


def test_check_calls_distinguish_noise_from_change(study, tmp_path):
    (tmp_path / "weight").write_text("2")
    runs = [
        write_untraceable_study(study, tmp_path, budget, noise="0.05 * rand()").run()
        for budget in (12, 16, 20)
    ]
    assert [run.calls["reused"] for run in runs] == [0, 8, 12]
    (tmp_path / "weight").write_text("20")
    assert write_untraceable_study(study, tmp_path, 24, noise="0.05 * rand()").run().calls["reused"] == 0


def test_under_a_version_a_changed_program_adds_no_calls(study, tmp_path):
    (tmp_path / "weight").write_text("2")
    write_untraceable_study(study, tmp_path, 12, "version = 1").run()
    (tmp_path / "weight").write_text("3")
    with pytest.raises(RunError, match=r"Change blackbox\.version"):
        write_untraceable_study(study, tmp_path, 20, "version = 1").run()


def test_flow_restarts_when_check_call_differs(study, tmp_path):
    (tmp_path / "weight").write_text("2")
    write_untraceable_study(study, tmp_path, 12).run()
    (tmp_path / "weight").write_text("3")
    process = write_untraceable_study(study, tmp_path, 16).run_subprocess("run", "study.toml", "--json")
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    assert json.loads(process.stdout)["calls"]["reused"] == 0


def test_file_read_on_cluster_worker_is_tracked(study, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with LocalCluster(n_workers=1, local_directory=str(tmp_path / "dask"), **options) as cluster:
        body = f"return float(open({str(tmp_path / 'k')!r}).read()) * x1"
        write_function_study(study, body, blackbox=f"scheduler = '{cluster.scheduler_address}'")
        assert_dependency_tracked(study, lambda w: (tmp_path / "k").write_text(str(w)), str(tmp_path / "k"))
