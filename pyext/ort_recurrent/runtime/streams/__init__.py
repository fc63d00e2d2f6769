"""Running a model frame by frame, for one caller or for many. Start at `core`."""
