"""Asks git which files of a folder it tracks, and which others it does not ignore."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from mayfly.errors import BadInputError
from mayfly.provenance import GitState

_SECONDS = 120
_SUBMODULE = "160000"


class GitError(Exception):
    """Git is missing, or cannot read the repository."""


@dataclass(frozen=True)
class Listing:
    """Git's view of a folder, with paths relative to it. A submodule or a nested repository is one entry."""

    tracked: list[str]
    untracked: list[str] | None  # None if git ignores the folder as a whole, and tracks nothing in it
    submodules: list[str]
    ignores_case: bool


@dataclass(frozen=True)
class Repository:
    """A git repository, given by its top folder."""

    top: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository | None":
        """Returns the innermost repository that contains a folder, or None."""
        return next((cls(each) for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)

    def listing(self, folder: Path) -> Listing:
        staged = [entry.partition("\t") for entry in self._entries(folder, "ls-files", "-z", "--stage")]
        is_ignored = (
            not staged and folder != self.top and self._git(self.top, "check-ignore", "--no-index", str(folder))
        )
        return Listing(
            tracked=[name for _, _, name in staged],
            untracked=None if is_ignored else self._entries(folder, "ls-files", "-z", "--others", "--exclude-standard"),
            submodules=[name for facts, _, name in staged if facts.startswith(_SUBMODULE)],
            ignores_case=self._git(self.top, "config", "--bool", "core.ignoreCase") == "true",
        )

    def state(self, workdir: Path | None) -> GitState:
        """Returns the commit, and whether it is all that there is. Raises GitError, also before the first commit."""
        commit = self._git(self.top, "rev-parse", "--verify", "HEAD")
        # `status` would run the filters in the repository's config, and those of each submodule.
        filters = self._entries(self.top, "config", "-z", "--name-only", "--get-regexp", r"^filter\.")
        without = [word for key in filters for word in ("-c", f"{key}={'false' * key.endswith('.required')}")]
        status = ["--no-optional-locks", "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=dirty"]
        dirty = self._git(self.top, *without, *status) or (workdir and self.listing(workdir).untracked != [])
        return GitState(commit=commit, dirty=bool(dirty))

    def exclude_files(self) -> list[Path]:
        """Returns the user's and then the repository's exclude file, or their usual paths if git does not answer."""
        users = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
        try:
            own = self._git(self.top, "rev-parse", "--git-path", "info/exclude")
            return [self.top / (self._git(self.top, "config", "--path", "core.excludesFile") or users), self.top / own]
        except GitError:
            return [users, self.top / ".git/info/exclude"]

    def _entries(self, folder: Path, *arguments: str) -> list[str]:
        return self._git(folder, *arguments).split("\0")[:-1]

    def _git(self, folder: Path, *arguments: str) -> str:
        # Git reads another user's repository, such as one mounted into a container, only if it is named explicitly.
        # The programs in its config cannot be trusted, so no file monitor and no fetch may start.
        command = ["git", f"--git-dir={self.top / '.git'}", f"--work-tree={self.top}", "-c", "core.fsmonitor="]
        command += ["-c", "core.precomposeUnicode=false", *arguments]
        # A hook's GIT_INDEX_FILE and the like are about another repository.
        env = {name: value for name, value in os.environ.items() if name[:4] != "GIT_" or name[:10] == "GIT_CONFIG"}
        env |= {"GIT_ALLOW_PROTOCOL": "", "LC_ALL": "C"}
        try:
            answer = subprocess.run(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise BadInputError(
                f"git has not answered about {folder} in {_SECONDS} s. See whether `git status` works there."
            ) from None
        except OSError as error:
            raise GitError("it is not installed" if error.filename == "git" else str(error)) from error
        if answer.returncode not in (0, 1):  # 1 is a "no"
            raise GitError(os.fsdecode(answer.stderr).strip().rpartition("\n")[2].removeprefix("fatal: "))
        return os.fsdecode(answer.stdout).removesuffix("\n")
