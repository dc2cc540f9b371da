"""One adapter a target: a subpackage with `adapter.TARGET`, found by its name."""
