"""What git would ignore, for a walk that asks about each folder before it enters it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Rule:
    base: Path
    regex: re.Pattern[str]
    ignores: bool
    folders_only: bool

    def matches(self, path: Path) -> bool:
        """The entry itself. pathspec also matches what lies below a match, which git does not: it prunes instead."""
        match = self.regex.search(path.relative_to(self.base).as_posix())
        is_itself = match is not None and not any(match.groupdict().values())
        return is_itself and (path.is_dir() or not self.folders_only)


Rules = tuple[Rule, ...]


def rules_in(base: Path, ignore_file: Path) -> Rules:
    if not ignore_file.is_file():
        return ()
    rules = []
    for line in ignore_file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines():
        folders_only = line.rstrip().endswith("/")
        with suppress(ValueError):  # git passes over a malformed line too
            for pattern in GitIgnoreSpec.from_lines([line.rstrip()[:-1] if folders_only else line]).patterns:
                if pattern.regex and pattern.include is not None:
                    rules.append(Rule(base, pattern.regex, pattern.include, folders_only))
    return tuple(rules)


def inherited_rules(root: Path) -> Rules:
    """From the top of the repository down to the parent of `root`."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return ()
    rules = rules_in(top, top / ".git/info/exclude")
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += rules_in(folder, folder / ".gitignore")
    # The job names this folder, so it is wanted: a rule such as `scratch/**` or `*` that covers it whole is dropped.
    if root != top and is_ignored(root, rules):
        return tuple(rule for rule in rules if not rule.matches(root / "\0any name"))
    return rules


def is_ignored(path: Path, rules: Rules) -> bool:
    return next((rule.ignores for rule in reversed(rules) if rule.matches(path)), False)
