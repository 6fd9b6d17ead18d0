"""Merging sets of column indices."""

from collections.abc import Sequence


def merge_overlapping_sets(sets: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return the connected components of `sets`: the unions of those that overlap, each sorted."""
    union_by_member: dict[int, set[int]] = {}
    for members in sets:
        union = union_by_member.setdefault(int(members[0]), {int(members[0])})
        for member in map(int, members[1:]):
            if member not in union:
                added = union_by_member.get(member, {member})
                union |= added
                union_by_member |= dict.fromkeys(added, union)
    return sorted({tuple(sorted(union)) for union in union_by_member.values()})
