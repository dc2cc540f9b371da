"""The one project, and the places and quotas that it has."""

import re

PROJECT = "acme-ml"
NUMBER = "123456789012"
WORKLOAD_POOL = f"{PROJECT}.svc.id.goog"
CALLER = f"airflow@{PROJECT}.iam.gserviceaccount.com"

_THREE_ZONES = """
    us-east4 us-east5 us-south1 us-west1 us-west2 us-west3 us-west4 northamerica-northeast1 northamerica-northeast2
    southamerica-east1 southamerica-west1 europe-west2 europe-west3 europe-west4 europe-west6 europe-west8 europe-west9
    europe-north1 europe-central2 europe-southwest1 asia-east1 asia-east2 asia-northeast1 asia-northeast2
    asia-northeast3 asia-south1 asia-south2 asia-southeast1 asia-southeast2 australia-southeast1 me-west1 me-central1
"""
_LETTERS = dict.fromkeys(_THREE_ZONES.split(), "abc") | {
    "us-central1": "abcf",
    "us-east1": "bcd",
    "europe-west1": "bcd",
}
ZONES = {region: [f"{region}-{letter}" for letter in letters] for region, letters in _LETTERS.items()}

PROJECT_METRICS = ("CPUS_ALL_REGIONS", "GPUS_ALL_REGIONS")


def region_of(location):
    """None for what is neither a region nor a zone."""
    region = re.sub(r"-[a-z]$", "", location)
    return region if location in [region, *ZONES.get(region, [])] and region in ZONES else None


def generous_quotas():
    # Compute's list has no metric for on-demand H100s, nor any for H200s and most TPUs: only Cloud Quotas has.
    gpus = [f"NVIDIA_{model}_GPUS" for model in ("T4", "L4", "V100", "A100", "A100_80GB")]
    spot_gpus = [f"PREEMPTIBLE_{metric}" for metric in [*gpus, "NVIDIA_H100_GPUS"]]
    tpus = ["TPU_LITE_PODSLICE_V5", "PREEMPTIBLE_TPU_LITE_PODSLICE_V5"]
    cpus = ["CPUS", "CPUS_ALL_REGIONS", "PREEMPTIBLE_CPUS", "A2_CPUS", "N2_CPUS"]
    return {
        **dict.fromkeys(cpus, (10_000, 0)),
        **dict.fromkeys([*gpus, *spot_gpus, "GPUS_ALL_REGIONS", "IN_USE_ADDRESSES", *tpus], (512, 0)),
        **dict.fromkeys(["SSD_TOTAL_GB", "DISKS_TOTAL_GB"], (500_000, 0)),
    }
