"""What every other layer builds on: nodes, symbols and model files."""
