"""Where a run's code came from, and how a job is shown to others without its secrets."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

MASK = "***"
_NOT_A_TOKENIZERS = "".join(f"(?<!{each}_)" for each in ("pad", "eos", "bos", "unk", "sep", "cls", "mask"))
_CREDENTIAL = (
    rf"(?<![^\W_])(?:{_NOT_A_TOKENIZERS}token|passw(?:or)?d|secret|credentials?|connection_?string|sig"
    r"|(?:api|access|account|private|secret|storage)_?key)"
)
_NAMES_A_SECRET = re.compile(rf"(?i){_CREDENTIAL}$")
_VALUE = r"""(?:"[^"$][^"]*"|'[^']+'|[^\s"'$,;&{}\[\]][^\s"',;&}\]]*)"""  # not a reference such as $HF_TOKEN
_IN_A_TEXT = re.compile(
    rf"""(?i)({_CREDENTIAL}["']?(?:=|: +|(?<=["']):|,\s*["']?value["']?: *)){_VALUE}"""
    r"|(?<=://)(?:[^/@\s:]*:[^/@\s]+|[^/@\s:]{20,})(?=@)"  # a URL's login, unless it is only a user's name
)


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
    Returns JSON without what looks like a credential: by its key's or variable's name, or as a URL's login.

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
    return _IN_A_TEXT.sub(rf"\1{MASK}", value) if isinstance(value, str) else value
