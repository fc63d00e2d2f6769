"""The folder that `ort-recurrent run` puts first on the path of each Python process."""
