"""The package as users install it: outside the checkout, with only the dependencies that it declares."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT, UNIT_VARIABLES

SOURCE_DIRECTORIES = {"src/vitalfew": "vitalfew"} | {
    name: f"vitalfew/{name}" for name in ("configs", "flows", "tasks")
}
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
UV = [sys.executable, "-m", "uv", "-q"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = ("airfoil", "cantera", "dask", "fmu", "optuna", "pybamm")
DECLARED = [
    Requirement(line)
    for line in [
        *PROJECT["dependencies"],
        *(line for e in EXTRAS for line in PROJECT["optional-dependencies"][e]),
    ]
]


def run_program(*words, cwd=None):
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    return subprocess.check_output(words, cwd=cwd, env=variables, text=True)


def copy_source(source):
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(
            ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)


@pytest.mark.thorough
def test_wheel_and_git_url_install_and_run(tmp_path, monkeypatch):
    source, environment = tmp_path / "source", tmp_path / "environment"
    monkeypatch.chdir(tmp_path)
    copy_source(source)
    expected = {
        f"{package_path}/{path.relative_to(source / directory)}"
        for directory, package_path in SOURCE_DIRECTORIES.items()
        for path in (source / directory).rglob("*")
        if path.is_file()
    }
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
        run_program(*GIT, *words, cwd=source)
    run_program(*UV, "build", "--wheel", "--out-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected

    run_program(*UV, "venv", "-p", sys.executable, environment)
    install = [*UV, "pip", "install", "-p", environment, "-c", ROOT / "constraints.txt"]
    for example, package in (("hypersonic", wheel), ("beam", f"git+{source.as_uri()}")):
        run_program(*install, "--reinstall-package", "vitalfew", package)
        run_program(environment / "bin/vitalfew", "init", example)
        result = json.loads(
            run_program(environment / "bin/vitalfew", "run", f"{example}/study.toml", "--json")
        )
        assert result["status"] == "completed" and result["keep"]


def test_every_package_that_the_source_imports_is_declared():
    imported = set()
    for path in (path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {entry.name.partition(".")[0] for entry in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    needed = {
        canonicalize_name(providers[name][0]) for name in imported - {*sys.stdlib_module_names, "vitalfew"}
    }
    assert "numpy" in needed and needed <= {canonicalize_name(entry.name) for entry in DECLARED}


def test_studies_run_on_the_lowest_declared_versions(study, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    copy_source(source)
    run_program(*UV, "venv", "-p", sys.executable, environment)
    lowest = [
        f"{requirement.name}=={bound.version}"
        for requirement in DECLARED
        for bound in requirement.specifier
        if bound.operator == ">="
    ]
    assert len(lowest) == len(DECLARED)
    run_program(*UV, "pip", "install", "-p", environment, source, *lowest)

    variables = f"{UNIT_VARIABLES}\nkind = {{ choices = ['a', 'b'] }}"
    study.write_model("return 2 * x1 + x2 + (kind == 'b')", "x1, x2, x3, kind")
    study.write_study("", variables, rest="[optimize]\nminimize = 'y'\nbudget = 10")
    result = json.loads(run_program(environment / "bin/vitalfew", "optimize", "study.toml", "--json"))
    # The variances are 4/12, 1/12, 0 and 1/4.
    assert list(result["scores"]["y"].values()) == pytest.approx([0.5, 0.125, 0, 0.375], abs=0.02)
    assert result["best"]["point"]["kind"] == "a"
    assert json.loads(run_program(environment / "bin/vitalfew", "verify", "--json"))["ok"]
    table = ROOT / "configs/beam"
    result = json.loads(run_program(environment / "bin/vitalfew", "run", table, "--store", "beam", "--json"))
    assert result["status"] == "completed" and result["keep"]
