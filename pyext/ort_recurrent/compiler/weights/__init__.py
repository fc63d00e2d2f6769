"""Store the weights of a rewritten model in a smaller type."""
