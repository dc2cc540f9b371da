"""A script that writes a lot: the bytes that its log uploads, Airflow's task log, and the page of its live run."""

import statistics
import tempfile
import threading
from pathlib import Path

import httpx

from benchmarks.recovery import cpu_seconds, family
from benchmarks.s3 import remote_for, s3_server
from mayfly.agent.live_upload import LiveUpload
from mayfly.agent.upload import LOG, save_rank
from mayfly.toolchain import RCLONE
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone
from tests.standins.emulators.network import network_to
from tests.support import wait_for
from tests.support.project import WAIT_FOR_GATE, Project

LOG_SIZE, UPLOADS = 10**9, 200
METRIC_LINES = 10**6
SCRIPT = f"""
import json, os, time
with open(os.environ["MAYFLY_OUTPUT_DIR"] + "/metrics.jsonl", "w") as file:
    for step in range({METRIC_LINES}):
        file.write(json.dumps(dict(step=step, loss=1 / (1 + step), accuracy=(step + 1) / {METRIC_LINES})) + "\\n")
began = time.monotonic()
for line in range(60_000):
    time.sleep(max(0, began + line / 1000 - time.monotonic()))
    print(f"step {{line}}: loss 0.123456, accuracy 0.987654", flush=True)
print("That was the last line.")
"""


def bytes_uploaded() -> None:
    with tempfile.TemporaryDirectory() as scratch, s3_server() as store, network_to(store) as network:
        rclone, layout = Rclone(RCLONE.path(), remote_for(network.connection)), RunLayout(f"{store.url}/run")
        live = LiveUpload(rclone, results := Path(scratch), layout, 1, 0)
        with (results / LOG).open("wb", buffering=0) as log:
            for _ in range(UPLOADS):
                log.write(b"%099d\n" % 0 * (LOG_SIZE // UPLOADS // 100))
                live.step(threading.Event())
        live_share = network.bytes_up / LOG_SIZE
        save_rank(rclone, results, layout, 1, 0)
        print(f"a log of 1 GB uploads {network.bytes_up / LOG_SIZE:.2f}x its size, {live_share:.2f}x while it grows")


def time_a_refresh(project: Project, run: str) -> None:
    url, airflow = project.api.url, family(project.home / "airflow/supervisor.pid")
    port, password = httpx.URL(url).port, (project.home / "airflow/keys/password").read_text().strip()
    server = [
        each for each in airflow if each.is_running() and any(c.laddr.port == port for c in each.net_connections())
    ]
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as web:
        token = web.post("/auth/token", json={"username": "admin", "password": password}).json()["access_token"]
        web.headers["Authorization"] = f"Bearer {token}"
        page = f"/mayfly/runs/{run}"
        wait_for(lambda: "accuracy <b>1</b>" in web.get(f"{page}/curves").text, "the last metrics", pause=1)
        ways = {
            "Airflow's list of runs": ["/api/v2/dags/~/dagRuns"],
            "a refresh": [page, f"{page}/curves", f"{page}/log"],
        }
        for label, paths in ways.items():
            used = cpu_seconds(server)
            times = [sum(web.get(path).raise_for_status().elapsed.total_seconds() for path in paths) for _ in range(10)]
            print(f"{label}: {statistics.median(times):.3f} s, and {(cpu_seconds(server) - used) / 10:.3f} s of CPU")


def a_talkative_run() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        try:
            (code := project.folder / "code").mkdir()
            (code / "talks.py").write_text(SCRIPT)
            project.write_job("talks", workdir="../../code", run=f"python talks.py\n{WAIT_FOR_GATE}")
            project.serve()
            command = project.start("run", "talks")
            command.wait_to_print("That was the last line.")
            ours = sum(each.stat().st_size for each in project.home.glob("airflow/logs/*talks/*/*train/*"))
            time_a_refresh(project, project.json("history", "talks")[0]["run"])
            project.open_gate(0)
            notices = command.finish(0).count("Lines are left out here")
            whole = len(project.log("talks", 0))
            print(f"a minute's flood of {whole / 1e6:.2f} MB: {ours / 1e6:.2f} MB of task log, with {notices} gaps")
        finally:
            project.end_what_we_started()


if __name__ == "__main__":
    bytes_uploaded()
    a_talkative_run()
