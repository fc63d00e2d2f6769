"""Starting a session over the rewritten model, by our class or by the patch. Start at `start`."""
