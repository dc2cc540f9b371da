"""
Makes a Python process of the script write its main thread's stack to a file on SIGURG, for probes.sh.

Every interpreter in the image imports this as it starts, whatever its version, so it must never fail or print.
"""

try:
    import faulthandler
    import os

    _SIGURG = 23  # importing `signal` would slow down every start
    _file = os.open(os.environ["MAYFLY_RANK_ROOT"] + "/control/probes/stacks", os.O_WRONLY | os.O_APPEND)
    # Walking the frames of other threads while they run crashes the process now and then.
    faulthandler.register(_SIGURG, _file, all_threads=False)
except Exception:
    pass
