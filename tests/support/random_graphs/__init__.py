"""Seeded random graphs, checked against stock ORT: see `python tests/support/random_graphs --help`.

`families` lists the generators, a file for each. A generator must be sound: an op that is not
continuous may read only values that are exact in stock, so that no fair rounding can flip it.
"""
