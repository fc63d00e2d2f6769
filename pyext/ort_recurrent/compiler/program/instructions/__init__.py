"""What instructions can do, a family a file."""
