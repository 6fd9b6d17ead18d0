"""Truncating a program's output of any length, in bounded memory. Standard library only.

A long text keeps its head and tail, and the lines that the outputs' regexes select from all of it.
"""

import re
from collections import deque
from collections.abc import Iterable

from vitalfew.simulators.regex_matching import find_line_matches, normalize_line_endings

# A text up to this size is kept complete.
MAX_COMPLETE_BYTES = 16_000_000
# The size of the head and of the tail of a longer text.
END_BYTES = 2_000_000
BLOCK_BYTES = 1_000_000
# A match of several lines may start this far back in the previous block.
OVERLAP_CHARACTERS = 20_000
_TRUNCATION_MARKER = re.compile(r"^\[vitalfew left out [\d,]+ bytes here\]\n", re.MULTILINE)

# An output's regex, and which of its matches it takes: "first", "last" or "all".
type Search = tuple[str, str]


def format_match_key(name: str, search: Search) -> str:
    """Return the key under which the lines that `search` selects from the text `name` are stored."""
    regex, mode = search
    return f"{name} {mode} {regex}"


def split_truncated_text(text: str) -> tuple[str, str] | None:
    """Return the head and tail of a truncated `text`, or None if it is complete."""
    marker = _TRUNCATION_MARKER.search(text)
    return (text[: marker.start()], text[marker.end() :]) if marker else None


class ExcerptBuilder:
    """Consumes the stream `name`, and retains what `searches` need if it exceeds `max_complete_bytes`."""

    def __init__(
        self, name: str, searches: Iterable[Search] = (), max_complete_bytes: int = MAX_COMPLETE_BYTES
    ) -> None:
        self._name, self._max_bytes = name, max_complete_bytes
        self._end_bytes = min(max_complete_bytes // 2, END_BYTES)
        self._byte_count, self._buffer = 0, bytearray()
        self._head, self._tail, self._overlap = b"", b"", ""
        # By search, the block that holds its match so far. For "all", the matching lines themselves.
        self._selected = dict.fromkeys(searches, "")

    def add_bytes(self, content: bytes) -> None:
        self._byte_count += len(content)
        self._buffer += content
        if self._byte_count > self._max_bytes and len(self._buffer) > min(BLOCK_BYTES, self._max_bytes):
            line_end = max(self._buffer.rfind(b"\n"), self._buffer.rfind(b"\r", 0, -1))
            self._consume_block((line_end + 1) or (self._buffer.rfind(b" ") + 1) or len(self._buffer))

    def build_texts(self) -> dict[str, str]:
        """Return the text by its name, and if it is truncated each search's lines by `format_match_key`."""
        if self._byte_count <= self._max_bytes:
            return {self._name: _decode_text(self._buffer)}
        self._consume_block(len(self._buffer))
        # Complete lines only, so that no number is cut.
        head = self._head[: self._head.rfind(b"\n") + 1]
        tail = self._tail.partition(b"\n")[2] or self._tail.partition(b" ")[2]
        marker = f"[vitalfew left out {self._byte_count - len(head) - len(tail):,} bytes here]\n"
        texts = {self._name: _decode_text(head) + marker + _decode_text(tail)}
        for (regex, mode), text in self._selected.items():
            if mode == "all" and len(text) > self._max_bytes:
                continue
            if mode != "all" and text:
                matches = find_line_matches(regex, text)
                text = (next(matches) if mode == "first" else deque(matches, 1)[0]).lines
            texts[format_match_key(self._name, (regex, mode))] = text
        return texts

    def _consume_block(self, byte_count: int) -> None:
        block = bytes(self._buffer[:byte_count])
        del self._buffer[:byte_count]
        self._head += block[: self._end_bytes - len(self._head)]
        self._tail = (self._tail + block)[-self._end_bytes :]
        if not self._selected:
            return
        text = self._overlap + normalize_line_endings(_decode_text(block))
        for (regex, mode), selected in self._selected.items():
            if mode == "all" and len(selected) <= self._max_bytes:
                self._selected[regex, mode] += _select_matching_lines(regex, text, len(self._overlap))
            elif (mode == "last" or not selected) and next(find_line_matches(regex, text), None):
                self._selected[regex, mode] = text
        self._overlap = text[-OVERLAP_CHARACTERS:].partition("\n")[2]


def _select_matching_lines(regex: str, text: str, offset: int) -> str:
    """Return the lines of each match of `regex` that ends after `offset`, each line once."""
    lines_by_end = {match.end: match.lines for match in find_line_matches(regex, text) if match.end > offset}
    return "".join(f"{lines}\n" for lines in lines_by_end.values())


def _decode_text(content: bytes | bytearray) -> str:
    return content.decode("utf-8-sig", errors="replace")
