"""The write-ahead log of a strategy's rounds: one line of JSON each, written before its evaluation."""

from pathlib import Path
from typing import Any

from vitalfew.store.files import append_json_lines, read_json_lines

# The values of each column of the requested points. An empty round marks the end of the strategy.
Round = dict[str, list[Any]]
# The key of the strategy's state within a stored round. No variable has this name.
STATE_KEY = ""


class RoundLog:
    """The rounds in the file `path` up to the first missing one, and the last strategy state among them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        rounds_by_index: dict[int, Round] = {}
        # Concurrent runs of one study both write each round, and the first line wins.
        for index, columns in read_json_lines(path):
            rounds_by_index.setdefault(index, columns)
        self.rounds: list[Round] = []
        self.strategy_state: Any = None
        while (columns := rounds_by_index.get(len(self.rounds))) is not None:
            self.strategy_state = columns.pop(STATE_KEY, self.strategy_state)
            self.rounds.append(columns)

    @property
    def is_finished(self) -> bool:
        return {} in self.rounds

    def append(self, columns: Round, strategy_state: Any = None) -> None:
        """Write the round `columns` durably, with the state of the strategy after choosing it."""
        line = columns | {STATE_KEY: strategy_state} if strategy_state else columns
        append_json_lines(self._path, [(len(self.rounds), line)])
        self.rounds.append(columns)
