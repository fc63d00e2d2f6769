"""The graph passes, one to a file. `order` lists them, and `editing.runner` runs them."""
