"""The cache of rewritten models. Start at `rewrites`."""
