"""The graph passes, one to a file. `rewriter` gives their order."""
