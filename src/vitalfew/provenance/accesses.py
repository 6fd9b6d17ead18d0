"""What one call read and wrote. Workers import this, so it uses only the standard library."""

from dataclasses import dataclass, field

# In a worker's scratch directory, the file to which its processes append their trace events.
EVENTS_FILE = "events"


@dataclass
class CallAccesses:
    """The dependencies that one call read and wrote, by label."""

    # The state of each dependency when the call ended.
    states: dict[str, str | None] = field(default_factory=dict)
    # Those that were certainly read, and not only referenced.
    confirmed: set[str] = field(default_factory=set)
    # Those that were modified during the call, before their first access.
    modified_before_read: set[str] = field(default_factory=set)
    # Those that were modified after their first access, with their signature at that access.
    modified_after_read: dict[str, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    # The files that were read, or found missing, before they were written.
    updated: set[str] = field(default_factory=set)
    # Whether the call ran a program, whose files a full disk may have truncated without an error.
    ran_program: bool = False
    enumerated_environment: bool = False

    def record_state(self, label: str, state: str | None, *, is_confirmed: bool) -> None:
        self.states.setdefault(label, state)
        if is_confirmed:
            self.confirmed.add(label)
