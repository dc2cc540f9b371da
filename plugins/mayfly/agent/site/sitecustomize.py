"""Loads mayfly_stacks.py into every interpreter that has this folder on its PYTHONPATH."""

import os
import sys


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
    __import__("mayfly_stacks")
    _import_the_images_own()
