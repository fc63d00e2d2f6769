"""The graph passes, one to a file. `transforms.pipeline` runs them in order."""
