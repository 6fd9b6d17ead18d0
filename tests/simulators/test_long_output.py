"""Programs with very long output, and disks that fill during an evaluation."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from vitalfew import RunError
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.simulators.excerpts import ExcerptBuilder, format_match_key
from vitalfew.simulators.output_parsing import parse_output
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext

VARIABLES = "x = { range = [0, 1] }"


def write_solver_study(study, script, outputs, top="budget = 12"):
    study.write("solve.sh", script)
    return study.write_study(
        top, VARIABLES, entry="command = ['sh', 'solve.sh', '{{ x }}']", rest=f"[outputs]\n{outputs}"
    )


def measure_peak_megabytes(*arguments):
    """Return the peak memory of a command or of any process that it starts, and its standard output."""
    script = """if True:
        import resource, subprocess, sys
        subprocess.run([sys.executable, "-m", "vitalfew.cli", *sys.argv[1:]], check=True)
        megabyte = 1e6 if sys.platform == "darwin" else 1e3
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / megabyte)
    """
    # From a small process: on Linux a child's peak starts at its parent's size.
    out = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    return float(out.split()[-1]), out


@pytest.mark.thorough
def test_gigabyte_of_output_is_parsed_in_bounded_memory(study):
    filler = (
        "yes 'iteration of the solver, with nothing to report but its residual' | head -c 500000000; echo"
    )
    write_solver_study(
        study, f'{filler}\necho "result = 12$1"\n{filler}', r"y = { regex = 'result = (\S+)' }"
    )
    megabytes, out = measure_peak_megabytes("check", "study.toml")
    assert megabytes < 500 and "result = 120.5" in out
    assert sum(path.stat().st_size for path in study.store.rglob("*")) < 5e6


def test_truncated_file_gives_later_outputs_but_no_wrong_match(study):
    filler = "yes 'iteration' | head -n 900000"
    script = f"(echo 'a = 1'; {filler}; echo 'a = 2'; echo 'b = 3'; {filler}; echo 'c = 4') > log.txt"
    write_solver_study(study, script, r"b = { file = 'log.txt', regex = 'b = (\S+)' }")
    assert "b = 3" in study.run_command("check", "study.toml")[1]
    outputs = "\n".join(
        rf"{name}_{match} = {{ file = 'log.txt', regex = '{name} = (\S+)', match = '{match}' }}"
        for name, match in (("a", "first"), ("a", "last"), ("c", "last"))
    )
    evaluator = StageContext.from_config(RunConfig(write_solver_study(study, script, outputs).path)).evaluator
    call = evaluator.evaluate(evaluator.space.unit_to_points(np.array([[0.5]]))).iloc[0]
    assert (call["a_first"], call["c_last"]) == (1, 4) and np.isnan(call["a_last"])
    assert "too long to keep" in call["_error"] and not evaluator.evaluated_keys


@pytest.mark.parametrize("regex", [r"^y = (\S+)", r"^step\ny = (\S+)"])
@pytest.mark.parametrize("match", ["first", "last", "all"])
def test_excerpt_gives_same_value_as_complete_text(regex, match):
    rng = np.random.default_rng(0)
    lines = [f"step\ny = {rng.normal()}" if rng.random() < 0.003 else "noise" for _ in range(40_000)]
    text, excerpt = "\r\n".join(lines), ExcerptBuilder("log", [(regex, match)], max_complete_bytes=8_000)
    for chunk in np.split(np.frombuffer(text.encode(), np.uint8), np.sort(rng.integers(len(text), size=900))):
        excerpt.add_bytes(chunk.tobytes())
    texts, spec = excerpt.build_texts(), OutputSpec(regex=regex, match=match)
    assert len(texts["log"]) < 8_100
    assert parse_output("y", spec, texts[format_match_key("log", (regex, match))]).value == (
        parse_output("y", spec, text).value
    )


ITERATION_SCRIPT = 'i=0; while [ $i -lt 3000 ]; do echo "y = 99$i"; i=$((i + 1)); done; echo "y = $1"'


def test_file_size_limit_does_not_truncate_stdout(study):
    write_solver_study(
        study, f"trap '' XFSZ; ulimit -f 4\n{ITERATION_SCRIPT}\nexit 0", r"y = { regex = 'y = (\S+)' }"
    )
    table = study.run().table("evaluations")
    assert table["y"].tolist() == table["x"].tolist()


def test_truncated_file_is_not_result(study):
    script = f"trap '' XFSZ; ulimit -f 4\n({ITERATION_SCRIPT}) > log.txt 2>/dev/null\nexit 0"
    with pytest.raises(RunError, match=r"log\.txt stops in mid-line"):
        write_solver_study(study, script, r"y = { file = 'log.txt', regex = 'y = (\S+)' }").run()


def test_file_at_size_limit_is_not_result(study):
    script = "trap '' XFSZ\nyes 'y = 99999' | head -c 9500000 > log.txt\ntail -n 1 log.txt"
    write_solver_study(study, script, r"y = { regex = 'y = (\S+)' }")
    limited = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9000000,) * 2); import vitalfew.cli.__main__"
    )
    process = subprocess.run(
        [sys.executable, "-c", limited, "check", "study.toml"], capture_output=True, text=True
    )
    assert process.returncode == 1 and "log.txt stops" in process.stderr


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize("ending", ["", "[ -e scratch ] && sleep 1 && rm scratch"])
def test_evaluation_on_full_disk_is_repeated(study, small_disk, ending):
    script = f"""
        echo "y = 99" > log.txt
        [ -e "$FILL" ] && cat /dev/zero > scratch
        ({ITERATION_SCRIPT}) >> log.txt
        {ending}
        grep '^y = [0-9]' log.txt | tail -n 1
    """
    flag = study.write("fill", "")
    write_solver_study(study, script.replace("$FILL", str(flag)), r"y = { regex = 'y = (\S+)' }")
    with pytest.raises(RunError, match="is full"):
        study.run(store=small_disk / "store")
    assert not list(small_disk.glob("store/calls/*/*.journal"))
    flag.unlink()
    table = study.run(store=small_disk / "store").table("evaluations")
    assert table["y"].tolist() == table["x"].tolist()


def test_subprocess_on_full_disk_gives_no_result(study, small_disk):
    study.write_model(
        """
        os.system("echo 99 > log; cat /dev/zero > scratch; seq 9999 >> log")
        return float(open("log").read().split()[-1])
        """,
        before="import os",
    )
    study.path = shutil.copytree(study.directory, small_disk / "study") / "study.toml"
    with pytest.raises(RunError, match="is full"):
        study.run(store=study.store)
    assert not list(study.store.glob("calls/*/*.journal"))


@pytest.mark.thorough
def test_check_of_2000_variables_uses_under_500_mb(study):
    variables = "\n".join(f"x{i} = {{ range = [0, 1] }}" for i in range(2000))
    study.write_model("return x.sum()", "x").write_study(variables=variables, blackbox="takes = 'vector'")
    megabytes, out = measure_peak_megabytes("check", "study.toml")
    assert megabytes < 500 and "at most 20,000 calls" in out
