"""Fingerprints and cache keys are those of commit 06602c1. If one changed, an upgrade would repeat calls.

The expected values in data/golden-keys-06602c1.json were computed by that commit, and are never regenerated.
"""

import json
from contextlib import nullcontext

import pytest

from tests.conftest import ROOT
from vitalfew import InputError

VARIABLES = """
[variables]
a = { range = [0, 1] }
b = { range = [1, 100], log = true }
n = { range = [1, 4], integer = true }
metal = ["steel", "alu"]
"""
FILES = {
    "model.py": "import helper\ndef f(a, b, n, metal):\n    return {'y': helper.GAIN * a + b / 100}\n",
    "helper.py": "GAIN = 2\n",
    "run.sh": "#!/bin/sh\nread line < input.txt\necho $line\n",
    "input.tmpl": "y = {{ a }} {{ b }} {{ n }} {{ metal }}\n",
    "runs.csv": "a,b,n,metal,y\n"
    + "".join(
        f"{i / 8},{i + 2},{i % 4 + 1},{('steel', 'alu')[i % 3 % 2]},{(26 * i + 2) / 100}\n" for i in range(8)
    ),
}
FUNCTION = VARIABLES + '[blackbox]\npython = "model.py:f"\n'
PROGRAM = VARIABLES + '[blackbox]\ncommand = ["./run.sh"]\ntemplates = { "input.txt" = "input.tmpl" }\n'
STUDIES = {
    "function": "budget = 20\nseed = 3\n" + FUNCTION,
    "version": "budget = 12\nrounds = 1\n" + FUNCTION + 'version = "2"\n',
    "early-stop": "budget = 60\nearly_stop = true\n" + FUNCTION,
    "earlier": "budget = 14\n" + FUNCTION + 'earlier = ["runs.csv"]\n',
    "program": "budget = 12\n" + PROGRAM + "[outputs]\ny = { regex = 'y = (\\S+)' }\n",
    "external": 'budget = 12\nrequire = ["a * n <= 3"]\n'
    + VARIABLES
    + "[blackbox]\nexternal = true\n[outputs]\ny = {}\n",
    "table": '[table]\npath = "runs.csv"\noutputs = ["y"]\n',
    "optimization": FUNCTION + '[optimize]\nminimize = "y"\nconstraints = ["y >= 0.5"]\ntotal = 8\n',
    "calibration": FUNCTION + "[optimize]\nmatch = { y = 1.0 }\ntotal = 8\n",
}


def collect_keys(study, name):
    """Run the study `name`, and return its keys that depend on no numerical result."""
    for file_name, text in FILES.items():
        study.write(file_name, text).chmod(0o755)
    study.write("study.toml", f'name = "golden"\n{STUDIES[name]}')
    with pytest.raises(InputError, match="Waiting") if name == "external" else nullcontext():
        study.run("optimize" if "[optimize]" in STUDIES[name] else "screen")
    (manifest_path,) = study.store.glob("runs/*/manifest.json")
    manifest = json.loads(manifest_path.read_text())
    stage_name, stage = next(iter(manifest["stages"].items()))
    # The confirmation's round log is keyed by the content of the proposal.
    logs = sorted(study.store.glob("calls/*/rounds/*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    has_first_log = name in ("early-stop", "optimization", "calibration")
    return {
        "fingerprint": manifest["identity"]["id"],
        "design": [stage["lineage"], stage["key"]] if stage_name == "design" else None,
        "round_log": logs[0].stem if has_first_log else None,
        "reuse_plans": [path.stem for path in study.store.glob("calls/*/rounds/*[0-9a-f].json")],
        "imports": [
            key for path in study.store.glob("calls/*/loans.json") for key in json.loads(path.read_text())
        ],
        "history": [path.stem for path in study.store.glob("keys/last-*")],
    }


@pytest.mark.parametrize("name", STUDIES)
def test_keys_equal_the_released_ones(study, name):
    expected = json.loads((ROOT / "tests/data/golden-keys-06602c1.json").read_text())
    assert collect_keys(study, name) == expected[name]
