"""The `local` target. Empty, because the cluster's own processes import through here and must start fast."""
