"""`python -m cwl_cuda`."""

import sys

from cwl_cuda.cli.main import main

sys.exit(main())
