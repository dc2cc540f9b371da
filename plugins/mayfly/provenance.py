"""Where a run's code came from, and how a job is shown to others without its secrets."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

MASK = "***"
_NAMES_A_SECRET = re.compile(
    r"(?i)(?:^|[\W_])(?:(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)token|passw(?:or)?d|secret|credentials?"
    r"|(?:api|access|account|private|secret)_?key)$"
)
_LOGIN_IN_A_URL = re.compile(r"(?<=://)[^/@\s:]*:[^/@\s]+(?=@)")


class GitState(BaseModel):
    """
    The repository that holds a job's workdir, or else its file.

    :param dirty: Whether a tracked file had changed, or the workdir had a file that is neither tracked nor ignored.
    """

    commit: str
    dirty: bool

    def __str__(self) -> str:
        return self.commit[:12] + " with changes" * self.dirty


def masked(value: Any) -> Any:
    """
    Returns JSON without what looks like a credential: by the name of its key or variable, or as a URL's login.

    The values of `secrets` are never in a job. This is for those that were written into it instead.
    """
    if isinstance(value, Mapping):
        is_a_secret_variable = _NAMES_A_SECRET.search(str(value.get("name", "")))  # as a pod lists them
        hidden = {key for key in value if _NAMES_A_SECRET.search(key) or (key == "value" and is_a_secret_variable)}
        return {
            key: MASK if key in hidden and isinstance(each, str) and each else masked(each)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [masked(each) for each in value]
    return _LOGIN_IN_A_URL.sub(MASK, value) if isinstance(value, str) else value
