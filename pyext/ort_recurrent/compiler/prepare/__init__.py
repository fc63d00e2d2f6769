"""Passes that put a graph into the form that the others expect, and that tidy it afterwards."""
