import os

from starts import cache, passes  # noqa: F401

# Tests change the pass, and must not touch the user's cache. Those of the cache name a folder.
os.environ["ORT_RECURRENT_CACHE"] = "off"
