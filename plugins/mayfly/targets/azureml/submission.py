"""Builds the Azure ML command job for an attempt, and uploads the files that its nodes start from."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from mayfly import names
from mayfly.errors import LaunchRejectedError
from mayfly.gang import payload
from mayfly.gang.credentials import StorageAccess, remote_for_storage
from mayfly.gang.environment import job_variables, sidecar_variables
from mayfly.gang.images import image_of
from mayfly.gang.spec import GangSpec
from mayfly.job.bucket import Bucket
from mayfly.job.units import megabytes
from mayfly.mount_source import MountSource
from mayfly.records import now
from mayfly.storage.run_storage import layout_of, whole_layout_of
from mayfly.targets.azureml.node.config import CODE, CONFIG, Access, NodeConfig
from mayfly.targets.azureml.options import compute_name, of_the_pool, pool_name
from mayfly.toolchain import NODE_BUNDLE
from mayfly.transfer.rclone import Rclone

if TYPE_CHECKING:
    from azure.ai.ml.entities import Command

    from mayfly.targets.azureml.vault import Vault

_NODE = Path(__file__).with_name("node")
_MAIN = "from mayfly.targets.azureml.node.main import main\n\nmain()\n"
_SECONDS_TO_FIND_RANK_0 = 600


@dataclass(frozen=True)
class Submission:
    """
    One attempt as a command job. The job's definition holds no secret and none of the user's commands.

    :param spec: The attempt.
    :param mounted: The `file_mounts` that Azure ML mounts, by their path in the container.
    :param storage_access: Which buckets the compute's identity can reach.
    """

    spec: GangSpec
    mounted: Mapping[str, MountSource]
    storage_access: StorageAccess

    @property
    def name(self) -> str:
        step = f"-{names.digest(self.spec.step_key, length=12)}" * bool(self.spec.step)
        return f"{self.spec.cluster.name}{step}-a{self.spec.attempt}"

    @property
    def pool(self) -> str:
        return pool_name(self.spec.cluster.name, self.spec.cluster.pool)

    @property
    def status_store(self) -> str:
        return f"{self._attempt_url}/board"

    def store_the_inputs(self, rclone: Rclone, secrets: Mapping[str, str], vault: "Vault | None") -> None:
        """Puts the secrets in the key vault, and uploads the node bundle, the code and the node config."""
        config = self._node_config(secrets, vault)  # first, or a destroy during a slow upload would miss the secrets
        for path in NODE_BUNDLE.paths().values():
            rclone.run(
                f"copy to {self._bundle_url}", ["copyto", "--size-only", str(path), f"{self._bundle_url}/{path.name}"]
            )
        rclone.write(f"{self._config_url}/start.sh", (_NODE / "start.sh").read_bytes())
        rclone.write(f"{self._config_url}/{CODE}", _code())
        rclone.write(f"{self._config_url}/{CONFIG}", json.dumps(asdict(config)).encode())

    def _node_config(self, secrets: Mapping[str, str], vault: "Vault | None") -> NodeConfig:
        spec = replace(self.spec, keep=None)  # a node cannot be inspected, so it is never kept
        config = NodeConfig(
            scripts=payload.scripts_of(spec.job),
            variables=job_variables(spec),
            sidecar_variables=sidecar_variables(spec, layout_of(spec).root, _SECONDS_TO_FIND_RANK_0),
            status_store=self.status_store,
            mounted=list(self.mounted),
            empty=[path for path, each in spec.inputs.items() if each.missing],
        )
        remote = remote_for_storage(spec, self.storage_access)
        assert remote is not None
        copies = payload.copy_specs(spec, self.mounted, self.storage_access)
        copies = [each | {"remote": self._as_the_compute(each["remote"])} for each in copies]
        access = Access(dict(secrets), self._as_the_compute(asdict(remote)), copies).to_text()
        if "vault" in self.spec.cluster.provider_data and not vault:
            raise LaunchRejectedError(f"the key vault {self.spec.cluster.provider_data['vault']} is gone.")
        if vault:
            config.access_in_the_vault, config.vault_audience = vault.put(access, spec.limits.deadline), vault.audience
        else:
            config.access = access
        return config

    def job(self) -> "Command":
        from azure.ai.ml import Input as JobInput
        from azure.ai.ml import PyTorchDistribution, command
        from azure.ai.ml.entities import Environment, ManagedIdentityConfiguration

        spec, job = self.spec, self.spec.job
        places = {"kit": (self._bundle_url, "download"), "orders": (self._config_url, "download")}
        places |= {f"mount_{number}": (each.location, "ro_mount") for number, each in enumerate(self.mounted.values())}
        memory_gb = float(spec.cluster.provider_data[of_the_pool("memory_gb", spec.cluster.pool)])
        # As much as a pod gets. The service's own 2 GB are too little for a DataLoader's workers.
        shm_megabytes = megabytes(job.shm_size) if job.shm_size else int(memory_gb * 1024)
        return command(
            name=self.name,
            display_name=f"{spec.step_key.title}, attempt {spec.attempt}",
            experiment_name=names.slug(job.name, 63),
            tags={**spec.labels, self.spec.cluster.name: "cluster"},
            compute=compute_name(self.pool),
            instance_count=job.num_nodes,
            distribution=PyTorchDistribution(process_count_per_instance=1),  # `run` starts one per GPU
            environment=Environment(image=spec.pinned(image_of(job, spec.cluster.placement))),
            identity=ManagedIdentityConfiguration(client_id=self.spec.cluster.provider_data["client_id"]),
            inputs={
                name: JobInput(type="uri_folder", path=_wasbs(place), mode=mode)
                for name, (place, mode) in places.items()
            },
            command="sh ${{inputs.orders}}/start.sh " + " ".join(f"${{{{inputs.{name}}}}}" for name in places),
            shm_size=f"{shm_megabytes}m",
            # The nodes stop and save earlier by themselves. This is the backstop if they, Airflow and the reaper fail.
            timeout=max(1, int((spec.limits.destroy - now()).total_seconds())),
        )

    def _as_the_compute(self, remote: dict[str, Any]) -> dict[str, Any]:
        """Makes an rclone remote use the compute's identity. A node has no other, so rclone need not search for one."""
        options = dict(remote["options"])
        if options.get("type") == "azureblob" and options.pop("env_auth", None):
            options |= {"use_msi": "true", "msi_client_id": self.spec.cluster.provider_data["client_id"]}
        return remote | {"options": options}

    @property
    def _attempt_url(self) -> str:
        return f"{layout_of(self.spec).attempts_transit(self.spec.attempt)}/{self.spec.cluster.name}"

    @property
    def _config_url(self) -> str:
        return f"{self._attempt_url}/orders"

    @property
    def _bundle_url(self) -> str:
        return f"{whole_layout_of(self.spec).transit}/kit"


def _wasbs(url: str) -> str:
    bucket = Bucket.at(url)
    return f"wasbs://{bucket.name}@{bucket.account}.blob.core.windows.net/{quote(bucket.path)}".rstrip("/") + "/"


def _code() -> bytes:
    """Returns a runnable zip archive of the agent and the `node` package."""
    own = {each.relative_to(payload.PACKAGE).as_posix(): each.read_text() for each in _NODE.glob("[a-z]*.py")}
    texts = payload.agent_files() | own
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", _MAIN)
        for folder in {folder for path in texts for folder in Path("mayfly", path).parents[:-1]}:
            archive.writestr(f"{folder}/__init__.py", "")
        for path, text in texts.items():
            archive.writestr(f"mayfly/{path}", text)
    return packed.getvalue()
