"""The report in a real browser, and the views for notebooks."""

import json
import os
import re
import shutil
import subprocess

import httpx
import numpy as np
import pandas as pd
import pytest

import vitalfew
from tests.conftest import needs_program

MARKUP_NAMES = ["<script>alert(1)</script>", "=1+1", "$x^{ [b]"]
CHROMIUM_FLAGS = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
CHROMIUM_FLAGS += ["disable-component-update", "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND"]


def start_driver():
    """It picks a port that is free for IPv6, and exits if that one is taken for IPv4. So try again."""
    for _ in range(10):
        driver = subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True)
        if started := next((line for line in driver.stdout if "successfully" in line), None):
            return driver, re.search(r"\d+", started)[0]
        driver.communicate()
    pytest.fail("chromedriver does not start")


@pytest.fixture
def browser(tmp_path):
    """Sends WebDriver commands to a headless Chromium."""
    flags = [*CHROMIUM_FLAGS, f"user-data-dir={tmp_path / 'profile'}", *["no-sandbox"] * (os.geteuid() == 0)]
    required_capabilities = {
        "goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags},
        "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"},
    }
    driver, port = start_driver()
    with driver:
        try:
            url = f"http://127.0.0.1:{port}/session"

            def send_command(command="", **body):
                return httpx.post(url + command, json=body, timeout=120).raise_for_status().json()["value"]

            url += "/" + send_command(capabilities={"alwaysMatch": required_capabilities})["sessionId"]
            yield send_command
            httpx.delete(url, timeout=60)
        finally:
            driver.terminate()


@needs_program("chromedriver")
def test_report_loads_offline_and_escapes_names(study, browser):
    variables = "\n".join(
        f"'{name}' = {{ range = [0, 1], unit = '<b>' }}" for name in [*MARKUP_NAMES, "idle"]
    )
    body = "if x[2] > 0.85:\n    raise ValueError('<img src=x>')\nreturn {'<i>y': 2 * x[0] + x[1]}"
    goal = "[optimize]\nminimize = '`<i>y`'\nbudget = 5"
    study.write_model(body, "x").write_study("name = '<u>'\nbudget = 60", variables, "takes = 'vector'", goal)
    run = study.run("optimize")
    browser("/url", url="about:blank")
    browser("/se/log", type="performance")
    browser("/url", url=run.report.as_uri())

    def evaluate_script(script):
        return browser("/execute/sync", script=f"return {script}", args=[])

    text = evaluate_script("document.body.innerText")
    assert all(entry in text for entry in (*MARKUP_NAMES, "<u>", "<i>y", "<img src=x>", "0.5 <b>"))
    assert text.index("Reduce:") < text.index("Optimization") < text.index("Where it failed")
    assert evaluate_script("document.querySelectorAll('script, img, u').length") == 0
    assert evaluate_script("document.querySelectorAll('figure').length") >= 10
    assert evaluate_script("document.documentElement.scrollWidth <= innerWidth")
    assert browser("/se/log", type="browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser("/se/log", type="performance")]
    requested_urls = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in requested_urls if not url.startswith(("data:", "chrome:"))} == {
        run.report.as_uri()
    }
    assert all(name in study.run_command("show")[1] for name in MARKUP_NAMES)


@pytest.mark.thorough
def test_report_of_162_variables_and_10_outputs_is_under_5_mb(study):
    variables = "\n".join(f"v{i} = {{ range = [0, 1] }}" for i in range(162))
    body = "return {f'y{i}': (i + 1) * x[:, 0] + x[:, 1] ** 2 for i in range(10)}"
    run = (
        study.write_model(body, "x")
        .write_study("budget = 200\nrounds = 1", variables, "takes = 'matrix'")
        .run()
    )
    assert run.report.read_text("utf-8").count("What matters for") == 10 and run.report.stat().st_size < 5e6


def test_result_plots_and_renders_in_notebook(tmp_path):
    x = pd.DataFrame(np.random.default_rng(0).random((50, 3)), columns=MARKUP_NAMES)
    result = vitalfew.score(x, x @ [1, 3, 2], technique="ridge")
    figure = result.plot()
    figure.savefig(tmp_path / "scores.png")
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [MARKUP_NAMES[i] for i in (1, 2, 0)]
    assert [bar.get_width() for bar in axes.patches] == sorted(result.scores["y"], reverse=True)
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
