"""Copies of `file_mounts` on nodes that share nothing with this machine. The stand-ins have no CSI driver."""

import pytest

from tests.support.clouds import GKE, world

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.targets]


def test_a_folder_and_another_clouds_bucket_reach_pods_on_gke(tmp_path):
    with world(tmp_path, ["gs", "s3"]) as clouds:
        clouds.stores["s3"].write("v3/shard", b"bucket ")
        (clouds.project.folder / "config.json").write_text("file")
        mounts = {
            "/data": {"source": "s3://models/v3", "mode": "mount", "conn_id": "s3_emulator"},
            "/config.json": "../../config.json",
        }
        run = "cat /data/shard /config.json > $MAYFLY_OUTPUT_DIR/read; if touch /data/new; then exit 1; fi"
        clouds.project.write_job("far", run=run, file_mounts=mounts, placements=[GKE], **clouds.storage("gs"))

        clouds.project.start("run", "far").finish(0)

        assert clouds.stored("gs", "far", "artifacts/read") == b"bucket file"
        assert [path for path in clouds.stores["gs"].paths() if ".mayfly" in path.replace(".mayfly-workdirs", "")] == []
        clouds.assert_nothing_is_left()
