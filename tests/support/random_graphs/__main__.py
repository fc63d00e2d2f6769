"""Starts the command, with the folder of tests on the path."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from random_graphs.command import main

sys.exit(main())
