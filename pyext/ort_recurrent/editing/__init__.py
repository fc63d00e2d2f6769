"""Changing a model: reading it in, the editor, its decisions, and the runner of passes."""
