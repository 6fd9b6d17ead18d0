from dataclasses import dataclass
from pathlib import Path

from vitalfew.simulators.base import Simulator
from vitalfew.simulators.jobs import Job, Outcome
from vitalfew.utils.config import ConfigModel


class Options(ConfigModel):
    table: str


@dataclass(frozen=True, kw_only=True)
class InterpolationJob(Job):
    table: str
    input_names: tuple[str, ...]

    def load(self, scratch_directory):
        import pandas as pd
        from scipy.interpolate import RBFInterpolator

        table = pd.read_csv(Path(self.directory, self.table))
        inputs = list(self.input_names)
        outputs = table.drop(columns=inputs)
        interpolator = RBFInterpolator(table[inputs], outputs)

        def evaluate_points(points):
            rows = interpolator(pd.DataFrame(points)[inputs])
            return Outcome(values=dict(zip(outputs.columns, rows.T.tolist(), strict=True)))

        return evaluate_points


class InterpolationSimulator(Simulator):
    options_type = Options

    def build_job(self, sources):
        sources.add_files(self.options.table, "blackbox.options.table")
        return InterpolationJob(
            directory=str(sources.directory), table=self.options.table, input_names=self.input_names
        )


SIMULATOR = InterpolationSimulator
