"""Python black boxes: calling styles, and every way of failing."""

import psutil
import pytest

from tests.conftest import wait_until
from vitalfew import InputError, RunError

EXPECTED_SCORES = pytest.approx([0.8, 0.2, 0], abs=0.01)


@pytest.mark.parametrize(
    ("takes", "body", "outputs", "names"),
    [
        ("vector", "return 2 * x[0] + x[1]", "", ["y"]),
        ("vector", "return 2 * x[0] + x[1], x[0]", "a = {}\nb = {}", ["a", "b"]),
        (
            "vector",
            "return {'n': {'a': 2 * x[0] + x[1]}, 'b': x[2], 'note': 'ok'}",
            "a = { key = 'n.a' }",
            ["a"],
        ),
        ("matrix", "assert x.ndim == 2\nreturn x @ [2, 1, 0]", "", ["y"]),
        ("matrix", "return x @ [[2, 1], [1, 0], [0, 0]]", "a = {}\nb = {}", ["a", "b"]),
        ("matrix", "return {'a': x @ [2, 1, 0], 'b': x[:, 0]}", "", ["a", "b"]),
    ],
)
@pytest.mark.thorough(quick_cases=3)
def test_calling_styles_give_same_scores(study, takes, body, outputs, names):
    run = (
        study.write_model(body, "x")
        .write_study(blackbox=f"takes = '{takes}'", rest=f"[outputs]\n{outputs}")
        .run()
    )
    assert list(run.result.scores) == names and run.result.scores[names[0]].tolist() == EXPECTED_SCORES
    assert len(study.calls) <= (5 if takes == "matrix" else 40)


def test_function_in_package_is_imported_and_fingerprinted(study):
    study.write("sim/__init__.py", "")
    study.write("sim/weights.py", "W = 2")
    study.write("sim/core.py", "from .weights import W\ndef f(x1, x2, x3): return W * x1 + x2")
    for entry in ("sim.core:f", "sim/core.py:f"):
        run = study.write_study(entry=f"python = '{entry}'").run()
        assert (
            run.result.scores["y"].tolist() == EXPECTED_SCORES
            and "module sim/weights.py" in run.manifest["identity"]["parts"]
        )


def test_one_bad_point_does_not_fail_its_batch(study):
    study.write_model("assert (x[:, 2] < 0.93).all()\nreturn x @ [2, 1, 0]", "x").write_study(
        blackbox="takes = 'matrix'"
    )
    table = study.run().table("evaluations")
    assert table["y"].isna().tolist() == (table["x3"] >= 0.93).tolist() and table["y"].isna().any()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(x1, x2, x3): pass", "no function 'f'. It has: g"),
        ("def f(a, b): pass", "cannot be called with the variables x1, x2 and x3"),
        ("import not_installed", r"No module named 'not_installed' \(model.py, line 1\)"),
        ("def f(:", "SyntaxError"),
        ("import os\nos.abort()", "crashed while loading"),
    ],
)
def test_load_error_names_its_cause(study, source, message):
    study.write("model.py", source)
    with pytest.raises(InputError, match=message):
        study.run()
    assert not list(study.store.glob("calls/*/*.journal"))


@pytest.mark.parametrize(
    ("rest", "message", "reused_count"),
    [
        ("[outputs]\nz = { expression = 'lfit * 2' }", "Did you mean 'lift'", 1),
        ("[optimize]\nminimize = 'darg'", "Did you mean 'drag'", 1),
        ("[outputs]\nlift = {}\ndarg = {}", "Did you mean 'drag'", 8),
    ],
)
@pytest.mark.thorough
def test_unknown_output_name_stops_run_and_keeps_calls(study, rest, message, reused_count):
    study.write_model("return {'lift': x1, 'drag': x2}")
    with pytest.raises(InputError, match=message):
        study.write_study(rest=rest).run()
    assert study.write_study().run().calls["reused"] == reused_count


def test_segfault_exit_and_hang_each_fail_one_call(study):
    study.write_model("""
        import ctypes, os, subprocess
        print("chatter")
        count = len(open("calls.log").readlines())
        if count == 3: ctypes.string_at(0)
        if count == 6: os._exit(4)
        if count == 9: raise SystemExit(1)
        if count == 12:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open("pid", "w").write(str(child.pid))
            child.wait()
        return 2 * x1 + x2
    """)
    run = study.write_study(blackbox="timeout = 2").run()
    failed = run.table("evaluations").query("_status != 'ok'")
    assert failed["_status"].tolist() == ["crash", "crash", "error", "timeout"]
    assert (
        "Segmentation fault" in failed["_error"].iloc[0]
        and run.result.scores["y"].tolist() == EXPECTED_SCORES
    )
    assert "chatter" not in study.capsys.readouterr().out
    pid = int((study.directory / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 10)

    assert study.run().calls["new"] == 0
    assert study.write_study(blackbox="timeout = 20").run().calls["failed"] == 3
    assert study.run(retry_failed=True).calls["failed"] == 0
    assert study.run_command("verify", run.id)[0] == 0


def test_retries_continue_until_success(study):
    study.write_model("assert len(open('calls.log').readlines()) % 3 == 0\nreturn 2 * x1 + x2")
    run = study.write_study(blackbox="retries = 2").run()
    assert run.calls == {"new": 40, "reused": 0, "failed": 0} and set(
        run.table("evaluations")["_attempt"]
    ) == {3}


def test_outage_stops_run_and_its_calls_are_retried(study):
    study.write_model(
        "assert not 15 < len(open('calls.log').readlines()) <= 23, 'licence'\nreturn 2 * x1 + x2"
    )
    with pytest.raises(RunError, match="last 8 calls all failed: AssertionError: licence"):
        study.run()
    assert study.run().calls.items() >= {"new": 25, "reused": 15, "failed": 0}.items()


def test_quick_failures_do_not_stop_a_run_while_a_slow_call_may_still_work(study):
    study.write_model("""
        import os, time
        try: os.mkdir("first")
        except FileExistsError: assert os.path.exists("done")
        else:
            while len(open("calls.log").readlines()) < 9: time.sleep(0.01)
            time.sleep(0.3)
            os.mkdir("done")
        return 2 * x1 + x2
    """)
    assert study.write_study(blackbox="workers = 2").run().calls["failed"] == 8


def test_slow_call_does_not_block_other_workers(study):
    study.write_model("""
        import os, time
        try: os.mkdir("first")
        except FileExistsError: pass
        else:
            while len(open("calls.log").readlines()) < 36: time.sleep(0.01)
        return 2 * x1 + x2
    """)
    assert study.write_study(blackbox="workers = 2\ntimeout = 60").run().calls["failed"] == 0


def test_failed_when_rejects_sentinel_value(study):
    run = (
        study.write_model("return -1 if x3 > 0.9 else 2 * x1 + x2")
        .write_study(blackbox="failed_when = 'y == -1'")
        .run()
    )
    assert run.calls["failed"] in (3, 4) and run.result.scores["y"].tolist() == EXPECTED_SCORES
