"""Turn loops and unrolled chains into a `Recurrence`, and that into a sequence op or a program."""
