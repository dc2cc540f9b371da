"""The six tasks of a job's DAG. They are thin: the work is in `mayfly.lifecycle`."""
