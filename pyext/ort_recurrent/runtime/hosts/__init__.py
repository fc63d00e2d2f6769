"""The Python half of what native hosts need: the graph pass on a miss, and a filled cache."""
