"""The messages about what was read from a table, and what was left out."""

from dataclasses import dataclass, field


@dataclass
class ParseDiagnostics:
    """Messages in order of occurrence. `notes` includes the `warnings`."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_note(self, text: str) -> None:
        self.notes.append(text)

    def add_warning(self, text: str) -> None:
        self.notes.append(text)
        self.warnings.append(text)
