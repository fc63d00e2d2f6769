"""Run the original and the rewritten model on the same inputs, and compare them."""
