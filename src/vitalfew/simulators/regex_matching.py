"""Matching an output's regex within single lines, and detecting partial numbers. Standard library only."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# The characters on either side of a captured number that can show it to be part of a longer one.
CONTEXT_LENGTH = 24
# A regex that names a line break may match across lines.
_MULTILINE_SYNTAX = re.compile(r"\\[nr]|\n|\[\\s\\S\]|\(\?[a-z]*s")
_NEGATED_CLASS = re.compile(r"\[\^[^\]]*\]")
_LABEL_END = re.compile(r"([=:]|[^\W\d])$")
# What always continues a number: more digits, or an exponent.
_FOLLOWING_DIGITS = re.compile(r"\d|\.\d|\.?#[A-Z]|\.?[eEdDqQ][-+]?\d")
_PRECEDING_DIGITS = re.compile(r"(\d\.?|[\d.][eEdD][-+]?|(?<![\w.])\.)$")
# Fortran drops the letter from an exponent of three digits.
_BARE_EXPONENT = re.compile(r"\d*\.\d+[-+]\d{3}(?![\d.])")
# What continues a number unless the regex itself names it: a prefix such as k, a power or a fraction.
_FOLLOWING_SCALE = re.compile(
    r"[fpnuµμmkKMGT]|[ij]\b| ?[x×*·] ?10\b|\^|\*\*\d|/\d|['’_\u00a0\u202f]\d{3}|:\d"
)
_PRECEDING_SCALE = re.compile(r"((?<![\w.])[\d.]+([kKMRmunp/:^]|[x×*·]10\^|\*\*)|\d['’_\u00a0\u202f])$")
# What may precede a comma within a number: 1 of 1,250.5, and 1.250 of 1.250,5.
_INTEGER_PART = r"(\d+|[1-9]\d{0,2}(\.\d{3})+)"
_PRECEDING_INTEGER_PART = re.compile(rf"(?<![\d.]){_INTEGER_PART},$")
# In a regex, a class that excludes commas, or a comma before the group: it treats commas as delimiters.
_COMMA_DELIMITER_SYNTAX = re.compile(r"\[\^[^\]]*,|,\)?(\\s\*| \*| \?)?\((?!\?)")


@dataclass(frozen=True)
class LineMatch:
    # The complete lines that contain the match.
    lines: str
    # The offset of their end in the text.
    end: int
    # None if the line has the regex's label, but no number after it.
    match: re.Match[str] | None


def find_line_matches(regex: str, text: str) -> Iterator[LineMatch]:
    """Yield the matches of `regex` in `text`, each within one line unless `regex` names a line break.

    The lines of `text` must end in a line feed.
    """
    pattern = re.compile(regex, re.MULTILINE)
    if _MULTILINE_SYNTAX.search(_NEGATED_CLASS.sub("", regex)):
        for match in pattern.finditer(text):
            end = _find_line_end(text, match.end())
            yield LineMatch(text[_find_line_start(text, match.start()) : end], end, match)
        return
    # Searching the whole text for the next candidate line is faster than testing every line.
    position = 0
    while position <= len(text) and (candidate := pattern.search(text, position)):
        start, end = _find_line_start(text, candidate.start()), _find_line_end(text, candidate.start())
        line, position = text[start:end], end + 1
        line_matches = [LineMatch(line, end, match) for match in pattern.finditer(line)]
        label, gap = text[candidate.start() : end].rstrip(), text[end : candidate.start(1)]
        if not line_matches and gap.isspace() and _LABEL_END.search(label):
            line_matches = [LineMatch(line, end, None)]
        yield from line_matches


def _find_line_start(text: str, position: int) -> int:
    return text.rfind("\n", 0, position) + 1


def _find_line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def normalize_line_endings(text: str) -> str:
    """End each line in a line feed. Solvers use a lone carriage return to overwrite the last iteration."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_partial_number(match: re.Match[str]) -> bool:
    """Return whether `match` captured only part of a number, as 1.5 is of 1.5e-07, -1.5, 1.5k and 21.5."""
    text, regex, number = match.string, match.re.pattern, match[1].strip()
    start = match.start(1) + match[1].index(number)
    end = start + len(number)
    context_start, context_end = max(0, start - CONTEXT_LENGTH), end + CONTEXT_LENGTH
    preceding = text[context_start:start]
    if _FOLLOWING_DIGITS.match(text, end) and not number.endswith(";"):
        return True
    for fortran_number in _BARE_EXPONENT.finditer(text, context_start, context_end):
        if fortran_number.start() < end and start < fortran_number.end() and fortran_number[0] not in number:
            return True
    if (scale := _FOLLOWING_SCALE.match(text, end)) and scale[0].strip()[0] not in _extract_literals(regex):
        return True
    # A comma between digits may be a thousands separator, a decimal separator or a delimiter.
    is_comma_delimited = bool(_COMMA_DELIMITER_SYNTAX.search(regex))
    # A second point after the comma shows two numbers, as in 1.250,2.5.
    continuation = r",\d+(?![\d.])" if "." in number else r",\d"
    if re.match(continuation, text[end:context_end]) and re.fullmatch(f"[-+]?{_INTEGER_PART}", number):
        return not (is_comma_delimited or "," in _extract_literals(regex))
    if number.startswith(("-", "+")):
        # Fixed-width columns print 1.0-2.0 for two numbers.
        return bool(re.search(r"[\d.][eEdD]$", preceding))
    if preceding.endswith(("-", "−", "–")) or _PRECEDING_SCALE.search(preceding):
        return f"{preceding[-1]}(" not in regex
    if _PRECEDING_DIGITS.search(preceding):
        return True
    return bool(_PRECEDING_INTEGER_PART.search(preceding)) and not is_comma_delimited


def _extract_literals(regex: str) -> str:
    """Return the literal characters of `regex` from the start of its capturing group on."""
    remainder = re.split(r"(?<!\\)\((?!\?[^P])", regex, maxsplit=1)[-1]
    return re.sub(r"\\[A-Za-z]|(?<!\\)[*^]|\{[\d,]*\}|\(\?(P<\w+>|:)?|^\?P<\w+>", "", remainder)
