"""The one form of a loop: its ports, lifting to it, and emitting from it."""
