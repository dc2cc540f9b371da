"""Runs' files in storage. `rclone`, `layout` and `upload` also run in the pods, on the standard library alone."""
