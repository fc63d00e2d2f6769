"""Whole models in, whole models out: `rewrite` and `make_streamable`."""
