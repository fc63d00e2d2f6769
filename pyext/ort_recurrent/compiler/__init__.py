"""The graph pass, which rewrites a model to use our ops. Start at `pipeline.py`."""
