"""`logs` and `download` beside whole runs."""

import subprocess
from contextlib import contextmanager

from tests.support import wait_for
from tests.support.project import WAIT_FOR_GATE

SECRET = "hunter2-s3cr3t-value"
LINES = 120_000  # of 100 bytes, which is past the kubelet's rotation at 10 MiB


def numbered(rank, first, last):
    return b"".join(b"%d %097d\n" % (rank, number) for number in range(first, last))


def printing(first, last):
    return f"""python -c 'for n in range({first}, {last}): print('$NODE_RANK', "%097d" % n)'"""


def logs(project, *arguments):
    return subprocess.run(
        [project.program, "logs", *arguments], env=project.env, stdout=subprocess.PIPE, check=True
    ).stdout


@contextmanager
def following(project, output, *arguments):
    command = [project.program, "logs", "-f", *arguments]
    with output.open("wb") as file, subprocess.Popen(command, env=project.env, stdout=file) as process:
        try:
            yield process
        finally:
            process.kill()


def start(project, job, *arguments, **env):
    run = project.start("run", job, *arguments, **env)
    wait_for(lambda: run.process.poll() is not None or list(project.home.glob(f"leases/open/{job}-*")), "the lease")
    assert run.process.poll() is None, run.output
    return run


def test_every_line_comes_once_live_followed_and_past_and_the_artifacts_arrive(project, tmp_path):
    steps = ["echo token $TOKEN", printing(0, LINES), WAIT_FOR_GATE, printing(LINES, LINES + 1000), "printf end"]
    steps.append("echo weights > $MAYFLY_OUTPUT_DIR/part-$NODE_RANK")
    project.write_job("talker", num_nodes=2, secrets=["TOKEN"], run="\n".join(steps))
    early = [b"token ***\n" + numbered(rank, 0, LINES) for rank in range(2)]
    whole = [early[rank] + numbered(rank, LINES, LINES + 1000) + b"end" for rank in range(2)]
    run, followed = start(project, "talker", TOKEN=SECRET), tmp_path / "followed"

    with following(project, followed, "talker", "--rank", "1") as follower:
        wait_for(lambda: followed.stat().st_size >= len(early[1]), "the lines before the gate")
        wait_for(lambda: logs(project, "talker") == early[0], "rank 0's lines before the gate")
        assert "is still live" in project.start("download", project.json("ls")[0]["run"]).finish(1)
        for rank in range(2):
            project.open_gate(rank)
        run.finish(0)
        assert follower.wait(60) == 0

    assert (followed.read_bytes() == whole[1], logs(project, "talker") == whole[0]) == (True, True)
    project.start("download", "talker", tmp_path / "out").finish(0)
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == dict.fromkeys(
        ["part-0", "part-1"], "weights\n"
    )
    project.assert_nothing_is_left()
