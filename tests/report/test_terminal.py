"""The terminal's table of scores."""

import numpy as np
import pandas as pd
import pytest


@pytest.mark.parametrize(
    ("arguments", "heading"),
    [
        ([], "total Sobol' index, normalized"),
        (["--option", "index=main"], "main Sobol' index, normalized"),
        (["--technique", "kraskov"], "mutual information, normalized"),
    ],
)
def test_score_heading_names_the_index(study, arguments, heading):
    table = pd.DataFrame(np.random.default_rng(0).random((60, 2)), columns=["a", "b"])
    table.assign(y=3 * table["a"] + table["b"]).to_csv("runs.csv", index=False)
    status, output, _ = study.run_command("score", "runs.csv", "--outputs", "y", *arguments)
    assert status == 0
    assert heading in output
