"""Time and peak memory of scoring tables with default settings, each in a fresh process.

    python -m benchmarks.tables [POWER_PLANT.csv] [--rows N]

The optional file is the UCI Combined Cycle Power Plant table, whose output column is PE. Without it, a
synthetic table of the same shape is used. Needs Linux or macOS.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.timing import VITALFEW_COMMAND, measure_process, print_table

COLUMN_COUNT = 50
BLOCK_ROWS = 20_000
# Of `compute_output`: x1 has variance 1/3, and x2 and x3 act only together, with variance 1/9.
EXACT_SCORES = np.r_[0.6, 0.2, 0.2, np.zeros(COLUMN_COUNT - 3)]
ARRAY_SCRIPT = """
import sys, numpy as np, vitalfew
result = vitalfew.score(np.load(sys.argv[1]), np.load(sys.argv[2]))
print('{"scores": %s}' % result.scores.to_json())
"""


def compute_output(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return x[:, 0] + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=len(x))


def write_large_tables(directory: Path, row_count: int) -> None:
    """Write the table in each format. It goes in blocks, since a child inherits its parent's peak memory."""
    rng, outputs = np.random.default_rng(0), []
    schema = pa.schema([(name, pa.float64()) for name in [*(f"x{i + 1}" for i in range(COLUMN_COUNT)), "y"]])
    with (
        pyarrow.csv.CSVWriter(directory / "large.csv", schema) as text,
        pyarrow.parquet.ParquetWriter(directory / "large.parquet", schema) as parquet,
        (directory / "x.npy").open("wb") as array,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (row_count, COLUMN_COUNT)}
        np.lib.format.write_array_header_1_0(array, header)
        for start in range(0, row_count, BLOCK_ROWS):
            x = rng.uniform(-1, 1, (min(BLOCK_ROWS, row_count - start), COLUMN_COUNT))
            outputs.append(compute_output(x, rng))
            block = pa.table([*x.T, outputs[-1]], schema=schema)
            text.write_table(block)
            parquet.write_table(block)
            array.write(x.tobytes())
    np.save(directory / "y.npy", np.concatenate(outputs))


def write_synthetic_plant(path: Path) -> Path:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9_568, 4))
    x[:, 1] = 0.84 * x[:, 0] + 0.54 * x[:, 1]
    table = np.column_stack([x, compute_output(x, rng)])
    np.savetxt(path, table, "%.4f", ",", header="a,b,c,d,PE", comments="")
    return path


def measure_scoring(*command: object) -> tuple[float, int, np.ndarray]:
    """Return the seconds, the peak bytes and the scores of `command`."""
    seconds, peak_bytes, stdout = measure_process(*command)
    (scores,) = json.loads(stdout)["scores"].values()
    return seconds, peak_bytes, np.array(list(scores.values()))


def generate_result_rows(directory: Path, plant: Path | None, rows: int) -> Iterator[list[str]]:
    name = "Power plant, CSV" if plant else "Stand-in for the power plant, CSV"
    plant = plant or write_synthetic_plant(directory / "plant.csv")
    seconds, peak_bytes, _ = measure_scoring(*VITALFEW_COMMAND, "score", plant, "--outputs", "PE", "--json")
    yield [name, f"{seconds:.1f}", f"{peak_bytes / 1e6:.0f}", "", ""]

    write_large_tables(directory, rows)
    jobs = {
        "arrays": (sys.executable, "-c", ARRAY_SCRIPT, directory / "x.npy", directory / "y.npy"),
        "Parquet": (*VITALFEW_COMMAND, "score", directory / "large.parquet", "--outputs", "y", "--json"),
        "CSV": (*VITALFEW_COMMAND, "score", directory / "large.csv", "--outputs", "y", "--json"),
    }
    for source, job in jobs.items():
        seconds, peak_bytes, scores = measure_scoring(*job)
        ratio, error = peak_bytes / (8 * rows * (COLUMN_COUNT + 1)), abs(scores - EXACT_SCORES).max()
        yield [
            f"{rows:,} x {COLUMN_COUNT}, {source}",
            f"{seconds:.1f}",
            f"{peak_bytes / 1e6:.0f}",
            f"{ratio:.1f}",
            f"{error:.3f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plant", nargs="?", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        header = ["Table", "Seconds", "Peak MB", "Peak over the data's size", "Largest error of a score"]
        print_table(header, generate_result_rows(Path(directory), arguments.plant, arguments.rows))


if __name__ == "__main__":
    main()
