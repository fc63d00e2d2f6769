"""One record for each ONNX op, with one family in each file.

A record is a subclass of `record.Op`, and holds all that is known of its ops: how to read their
arguments at each opset, the types, shapes and values of their results, what they do to each axis,
whether they can fail, and their instructions. Whatever a record leaves out is not known, which is
always safe. `table` finds a node's record, and `compiler` makes a program of nodes.
"""
