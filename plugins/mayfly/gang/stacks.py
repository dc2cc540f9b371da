"""Describes where a gang's processes wait, with those that differ from the others first."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mayfly.agent.protocol import Frame, RankStacks

_GROUPS_IN_A_CAUSE, _NAMES_SHOWN = 6, 8
_NO_PYTHON = (
    "no Python process answered. Its script runs none just now, or runs it with -S, or has replaced PYTHONPATH "
    "where it should extend it"
)


class Group(NamedTuple):
    """The processes that wait at the same place, by their rank."""

    frames: list[Frame]
    members: dict[int, list[str]]

    @property
    def who(self) -> str:
        names = [f"rank {rank} ({_listed(names)})" for rank, names in self.members.items()]
        text = _listed(names)
        return text[:1].upper() + text[1:]

    @property
    def where(self) -> str:
        """The innermost line of the user's own code, and the innermost of all if that is another."""
        if not self.frames:
            return "no stack came, as from a process that is stopped or blocked in the kernel"
        own = next((each for each in self.frames if each.is_the_users), self.frames[0])
        return line_of(own) + ("" if own == self.frames[0] else f", in {line_of(self.frames[0])}")


def groups_of(stacks: Mapping[int, RankStacks]) -> list[Group]:
    """Returns the groups of processes, the smallest first. In a hung collective that is the one which never came."""
    groups: dict[str, Group] = {}
    for rank, of_the_rank in sorted(stacks.items()):
        for process in of_the_rank.processes:
            # By all of the user's lines, since two calls of one helper are different places.
            place = repr([*process.frames[:1], *(each for each in process.frames if each.is_the_users)])
            groups.setdefault(place, Group(process.frames, {})).members.setdefault(rank, []).extend(process.names)
    return sorted(groups.values(), key=lambda each: sum(map(len, each.members.values())))


def summary_of(stacks: Mapping[int, RankStacks]) -> Iterator[str]:
    """Yields the lines for the cause of a gang that was stopped for doing nothing."""
    groups = groups_of(stacks)
    if groups:
        yield "Where the processes were:"
    places = [each.where for each in groups]
    for group in groups[:_GROUPS_IN_A_CAUSE]:
        callers = [line_of(each) for each in group.frames if each.is_the_users][1:3]
        is_ambiguous = places.count(group.where) > 1 and callers
        yield f"  {group.who}: {group.where}" + (f", called from {' from '.join(callers)}" if is_ambiguous else "")
    if more := groups[_GROUPS_IN_A_CAUSE:]:
        yield f"  And {len(more)} more places. Each rank's stacks are stored beside its log."
    if groups and (silence := without_an_answer(stacks)):
        yield f"  {silence}"


def without_an_answer(stacks: Mapping[int, RankStacks]) -> str | None:
    ranks = [str(rank) for rank, each in sorted(stacks.items()) if not each.processes]
    return f"On rank {_listed(ranks)}, {_NO_PYTHON}." if ranks else None


def line_of(frame: Frame) -> str:
    file = re.sub(r"^.*/((site|dist)-packages|lib/python[\d.]+t?(?!.*-packages/)|mayfly/workdir)/", "", frame.file)
    return f"{frame.function} ({file}:{frame.line})"


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
