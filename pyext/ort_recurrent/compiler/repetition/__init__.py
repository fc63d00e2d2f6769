"""`over_streams` and `over_frames`: make a per-frame model run many frames in one call."""
