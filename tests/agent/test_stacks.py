"""The stacks of real processes, taken through the real entrypoint."""

import json
import os
import sys
import venv
from contextlib import suppress

import psutil
import pytest

from mayfly.agent import stacks
from mayfly.agent.protocol import Frame, ProcessStack, RankStacks, stacks_in
from mayfly.gang.stacks import summary_of
from tests.standins import gpu
from tests.support import wait_for
from tests.support.entrypoint import loopback_gang

pytestmark = pytest.mark.integration

WAITS = """
import multiprocessing, os, threading, time

def wait_in_a_child():
    time.sleep(1000)

def wärten():
    print("up", flush=True)
    while not os.path.exists("gate"):
        sum(range(1000))

threading.Thread(target=wait_in_a_child, daemon=True).start()
multiprocessing.get_context("fork").Process(target=wait_in_a_child, daemon=True).start()
wärten()
"""


BUSY_THREADS = """
import os, signal, threading, time

def recurse(depth):
    return depth and recurse(depth - 1)

def churn():
    while True:
        recurse(300)

for _ in range(2):
    threading.Thread(target=churn, daemon=True).start()
if not (child := os.fork()):
    for _ in range(2000):
        os.kill(os.getppid(), signal.SIGURG)
        time.sleep(0.001)
    os._exit(0)
os.waitpid(child, 0)
"""


def dump_of(rank):
    (answer := rank.control / "probes/answer-stacks").unlink(missing_ok=True)
    (rank.control / "probes/ask-stacks").write_text("\n")
    wait_for(answer.exists, "the stacks", pause=0.02)
    return answer.read_text()


def test_each_process_shows_its_main_thread_and_goes_on_unharmed(tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    run = f"sleep 1000 & RANK=5 {sys.executable} -W ignore train.py"

    with loopback_gang(tmp_path, run=run, workdir=str(tmp_path)) as [rank]:
        rank.wait_to_print("up")
        found = [stacks.parse(dump_of(rank)) for _ in range(3)]
        (tmp_path / "gate").touch()

        assert rank.finish() == "up\n"
    for parent, child in found:
        assert [each.function for each in parent.frames if each.is_the_users] == ["wärten", "<module>"]
        assert child.names == ["a child of worker 5"]
        assert (parent.names, child.frames[0]) == (["worker 5"], Frame("wait_in_a_child", f"{tmp_path}/train.py", 5))


def test_busy_threads_survive_many_looks(tmp_path):
    (tmp_path / "train.py").write_text(BUSY_THREADS)

    with loopback_gang(tmp_path, run=f"{sys.executable} -W ignore train.py", workdir=str(tmp_path)) as [rank]:
        assert rank.finish() == ""
        assert (rank.control / "probes/stacks").read_text().count("in <module>") > 100


def test_a_hanging_nvidia_smi_does_not_use_up_the_stop_grace(tmp_path):
    env = {"PATH": f"{gpu.install(tmp_path / 'bin', 1)}:{os.defpath}", "GPU_STATE": "hanging"}

    with loopback_gang(tmp_path, env, run="echo up; sleep 1000") as [rank]:
        rank.wait_to_print("up")
        (rank.control / "probes/ask-gpus").write_text("index\n")
        wait_for(lambda: any(x.cmdline() == ["sleep", "1000"] for x in children_of_the_probe(rank)), "the hang")
        rank.stop(1000)

        assert rank.finish(143).removesuffix("Terminated\n") == "up\n"  # bash may see `sleep` end first


def children_of_the_probe(rank):
    own = psutil.Process(rank.process.pid).children()
    with suppress(psutil.Error):
        return [child for each in own if "gpus" in each.cmdline() for child in each.children()]
    return []


def test_the_images_own_sitecustomize_still_runs_and_the_path_is_as_it_was(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    (packages / "sitecustomize.py").write_text("print('own')")
    code = 'import sys; print([x for x in sys.path if "mayfly/agent" in x])'
    run = f"PYTHONPATH=$PYTHONPATH:{packages} {sys.executable} -c '{code}'"

    with loopback_gang(tmp_path, run=run) as [rank]:
        assert rank.finish() == "own\n[]\n"


def test_a_python_whose_own_sitecustomize_comes_first_shows_its_stack_too(tmp_path):
    """Debian's lies among the standard library."""
    venv.create(tmp_path / "rank-0/workdir/.venv", symlinks=True)
    (workdir := tmp_path / "rank-0/workdir").joinpath("sitecustomize.py").write_text("print('own')")
    (workdir / "train.py").write_text(WAITS)
    run = "PYTHONPATH=. .venv/bin/python -W ignore train.py"

    with loopback_gang(tmp_path, {"MAYFLY_IN_A_CONTAINER": "1", "PATH": "/nowhere"}, run=run, workdir=str(workdir)) as [
        rank
    ]:
        rank.wait_to_print("up")
        dump = dump_of(rank)
        (workdir / "gate").touch()

        assert (rank.finish(), "wait_in_a_child" in dump) == ("own\nup\n", True)


def stack(*places):
    return [Frame(function, file, int(line)) for function, file, line in map(str.split, places)]


def test_the_odd_one_comes_first_and_two_calls_of_one_helper_are_told_apart():
    library = "all_reduce /opt/lib/python3.12/site-packages/torch/c10d.py 30"
    usual, odd = (stack(library, "sync /mayfly/workdir/a.py 2", f"main /mayfly/workdir/a.py {n}") for n in (7, 9))
    found = {
        rank: RankStacks("", True, [ProcessStack([f"worker {rank}"], odd if rank == 2 else usual)]) for rank in range(3)
    }

    place = "sync (a.py:2), in all_reduce (torch/c10d.py:30)"
    assert list(summary_of(found | {3: RankStacks("", True, [])}))[1:3] == [
        f"  Rank 2 (worker 2): {place}, called from main (a.py:9)",
        f"  Rank 0 (worker 0), rank 1 (worker 1): {place}, called from main (a.py:7)",
    ]


@pytest.mark.parametrize("size", [1, 16, 256])
def test_deep_stacks_of_a_large_gang_fit_the_status_store_and_keep_their_place(size):
    def deep(line):
        return stack(
            *[f"call /opt/lib/python3.12/site-packages/torch/nn/module.py {n}" for n in range(99)], f"main a.py {line}"
        )

    processes = [ProcessStack([f"worker {n}"], deep(1 + (n == 6))) for n in range(8)]
    entries = RankStacks("id", False, processes).to_entries(0, size)

    assert len(json.dumps(entries)) * size < 140_000
    assert [(len(x.names), x.frames[-1].line) for x in stacks_in(entries)[0].processes] == [(1, 2), (7, 1)]
