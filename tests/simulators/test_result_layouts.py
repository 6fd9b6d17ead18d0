"""Results whose layout could be misread: the stored number is the right one, or there is none."""

import errno
import os

import pandas as pd
import pytest

from vitalfew import InputError
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.simulators.output_parsing import MissingOutputError, parse_output
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.store.store import Store
from vitalfew.study.schema import ATTEMPT_COLUMN, ERROR_COLUMN


def read_stored_records(study):
    (directory,) = study.store.glob("calls/*/")
    journal = Journal(Store(study.store), directory.name)
    journal.load_new_records()
    return [record for record, _ in journal.get_latest(["x1", "x2", "x3"]).values()]


def test_submitted_vector_is_ordered_by_element_index(study):
    study.write_study(entry="external = true", rest="[outputs]\ny = {}")
    study.run_command("pending", "study.toml", "--to", "points.csv")
    sheet = pd.read_csv("points.csv").drop(columns="y")
    # Sorted as text, y[10] comes before y[2].
    sheet = sheet.assign(**{f"y[{i}]": i for i in sorted(range(12), key=str)})
    sheet.to_csv("points.csv", index=False)
    assert study.run_command("submit", "study.toml", "points.csv")[0] == 0
    assert [record.values for record in read_stored_records(study)] == [{"y": [list(range(12))]}] * 36


def test_thousands_separator_is_not_decimal_separator():
    spec = OutputSpec(file="out.csv")
    with pytest.raises(MissingOutputError, match="1,250"):
        parse_output("mass", spec, "mass\tstress\n1,250\t3.5\n")
    assert parse_output("mass", spec, "mass\tstress\n1,250\t3,5\n").value == 1.25
    assert parse_output("mass", spec, "mass\tstress\n1,25\t3.5\n").value == 1.25


def test_transposed_result_is_rejected_even_with_square_batches(study):
    body = "time.sleep(0.5)\nreturn np.array([x[:, 0], x[:, 1], x[:, 2], x.sum(axis=1)])"
    study.write_model(body, "x", before="import time\nimport numpy as np")
    # With a timeout, the batches of a slow function stay at four points.
    study.write_study(
        blackbox="takes = 'matrix'\ntimeout = 2", rest="[outputs]\na = {}\nb = {}\nc = {}\nd = {}"
    )
    with pytest.raises(InputError, match="one row a point"):
        study.run()


def test_partial_journal_line_does_not_corrupt_next_record(tmp_path, monkeypatch):
    def fsync_partially(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - 20)
        raise OSError(errno.EIO, "Input/output error")

    store = Store(tmp_path, create=True)
    journal = Journal(store, "box")
    with journal.lock_for_writing():
        journal.append(JournalRecord({"x": [0.1]}, [1]))
        with monkeypatch.context() as faulty, pytest.raises(OSError, match="Input/output"):
            faulty.setattr(os, "fsync", fsync_partially)
            journal.append(JournalRecord({"x": [0.2]}, [1]))
        journal.append(JournalRecord({"x": [0.3]}, [1]))
    reopened = Journal(store, "box")
    reopened.load_new_records()
    assert set(reopened.get_latest(["x"])) == {(0.1, 0), (0.3, 0)}


@pytest.mark.parametrize(("first", "second"), [([0], [0, 1]), ([0, 1], [0])])
@pytest.mark.thorough
def test_stored_evaluations_follow_current_exit_codes(study, first, second):
    script = 'echo "y = $1"\ncase $2 in 0.1*) exit 1;; esac\n'
    study.write("solve.sh", script)

    def evaluate_with_exit_codes(exit_codes):
        entry = 'command = ["sh", "solve.sh", "{{ x1 }}", "{{ x2 }}", "{{ x3 }}"]'
        outputs = "[outputs]\ny = { regex = 'y = (\\S+)' }"
        study.write_study(entry=entry, blackbox=f"exit_codes = {exit_codes}", rest=outputs)
        return study.run().table("evaluations")

    for exit_codes in (first, second):
        table = evaluate_with_exit_codes(exit_codes)
        has_exit_code_1 = table["x2"].between(0.1, 0.2, inclusive="left")
        assert has_exit_code_1.any() and (table[ATTEMPT_COLUMN] == 1).all()
        expected = table["x1"] if 1 in exit_codes else table["x1"].mask(has_exit_code_1)
        assert table["y"].equals(expected)
        assert table[ERROR_COLUMN].str.startswith("exit code 1").equals(expected.isna())
