"""What can be proved about a graph: shapes, constants, loop counts and the meaning of cells."""
