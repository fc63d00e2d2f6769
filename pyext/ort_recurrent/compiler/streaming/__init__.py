"""`make_streamable`: prove that a model can run in chunks, and expose its state."""
