import sys

from ageflow.cli.main import main

sys.exit(main())
