"""Snapshots of the checkpoint folder. All but `finalize` and `v1` run on nodes, with the standard library alone."""
