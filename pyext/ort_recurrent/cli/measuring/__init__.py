"""Time a model, and find where the time goes."""
