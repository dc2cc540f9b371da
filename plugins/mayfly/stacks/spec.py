"""The values that describe a Pulumi stack and the backend that stores its state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mayfly import settings
from mayfly.util import files

_OTHER_LAYOUTS = (
    *("PULUMI_DIY_BACKEND_GZIP", "PULUMI_DIY_BACKEND_ZSTD", "PULUMI_DIY_BACKEND_LEGACY_LAYOUT"),
    *("PULUMI_SELF_MANAGED_STATE_GZIP", "PULUMI_SELF_MANAGED_STATE_LEGACY_LAYOUT", "PULUMI_SKIP_CHECKPOINTS"),
)


@dataclass(frozen=True)
class Backend:
    """
    A Pulumi backend: where the state is stored, and how its secrets are encrypted.

    Unset fields come from the environment and from `pulumi login`, as on the command line.
    """

    url: str | None = None
    passphrase: str | None = field(default=None, repr=False)
    secrets_provider: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of_mayfly(cls) -> "Backend":
        """Returns the backend in Mayfly's home folder, which holds the stacks of Mayfly's own runs."""
        folder = settings.private_home() / "pulumi"
        (folder / "state").mkdir(parents=True, exist_ok=True)
        env = {"PULUMI_HOME": str(folder / "home"), "PULUMI_DISABLE_REGISTRY_RESOLVE": "true"}
        # Mayfly reads the stacks' files itself, so a worker's own settings must not change how they are written.
        env |= dict.fromkeys(_OTHER_LAYOUTS, "false")
        return cls((folder / "state").as_uri(), files.persistent_secret(folder / "passphrase"), "passphrase", env)

    def environment(self) -> dict[str, str]:
        named = {"PULUMI_BACKEND_URL": self.url, "PULUMI_CONFIG_PASSPHRASE": self.passphrase}
        # A scratch config has no key of its own. Pulumi would then make a new one, and silently re-key the stack.
        keep_the_key = {"PULUMI_FALLBACK_TO_STATE_SECRETS_MANAGER": "true"}
        return {**keep_the_key, **self.env, **{name: value for name, value in named.items() if value is not None}}


@dataclass(frozen=True)
class StackSpec:
    """A stack of an inline program (`project`, `program`) or of a project folder (`work_dir`)."""

    name: str
    project: str | None = None
    program: Callable[[], None] | None = None
    work_dir: Path | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    secret_config: Mapping[str, str] = field(default_factory=dict, repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # for the providers: it never reaches the state
