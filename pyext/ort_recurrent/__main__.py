import sys

from ort_recurrent.cli import main

sys.exit(main())
