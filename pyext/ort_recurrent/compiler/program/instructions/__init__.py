"""The operations of instructions, with one family in each file."""
