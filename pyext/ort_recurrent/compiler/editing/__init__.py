"""Changing a model: reading it in, the editor, and the report of what was done."""
