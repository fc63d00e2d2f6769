"""What can be proved of each value in a graph: its type, its shape and its contents."""
