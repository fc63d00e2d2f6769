"""Compile the layers around the recurrences into programs that run once a call."""
