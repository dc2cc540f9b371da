"""Installs notes_plugin.py. Never import that: its protobuf messages clash with those of Google's client."""

import sys
from pathlib import Path

PLUGIN = Path(__file__).with_name("notes_plugin.py")


def install(folder):
    """Returns the file that appears when the engine has been interrupted."""
    program, interrupted = folder / "pulumi-resource-notes", folder / "interrupted"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{PLUGIN}" "{interrupted}" "$@"\n')
    program.chmod(0o755)
    return interrupted
