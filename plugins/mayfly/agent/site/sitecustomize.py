"""
Makes a Python process of the script write its stacks to a file on SIGURG, for probes.sh.

Every interpreter in the image imports this as it starts, whatever its version, so it must never fail or print.
"""

import os
import sys


def _write_stacks_on_a_signal() -> None:
    import faulthandler

    sigurg = 23  # importing `signal` would slow down every start
    file = os.open(os.environ["MAYFLY_RANK_ROOT"] + "/control/stacks", os.O_WRONLY | os.O_APPEND)
    faulthandler.register(sigurg, file, all_threads=True)


def _import_the_images_own() -> None:
    """Imports the `sitecustomize` that this one hides, if there is one."""
    here, this = os.path.dirname(__file__), sys.modules.pop(__name__)  # noqa: PTH120
    sys.path[:] = [each for each in sys.path if each != here]
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    try:  # noqa: SIM105
        _write_stacks_on_a_signal()
    except Exception:
        pass
    _import_the_images_own()
