"""What the rest of the compiler builds on: nodes, symbolic sizes, facts and model files."""
