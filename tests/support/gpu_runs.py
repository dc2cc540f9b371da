"""Jobs on this machine's GPUs, which a stand-in `nvidia-smi` on PATH pretends that it has."""

from mayfly.toolchain import TRAINING_PYTHON


def on_gpus():
    """With the Python that the other tests have, since the one with CUDA is a download of gigabytes."""
    return {"target": "local", "gpus": True, "python": str(TRAINING_PYTHON.path())}
