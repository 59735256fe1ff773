"""The `ageflow` command, which also prints how long it took once its imports were done."""

import json
import sys
import time

from ageflow.cli.main import import_command, main
from ageflow.cli.options import make_parser

options, _ = make_parser().parse_known_args()
import_command(getattr(options, "module", options.command))
start = time.perf_counter()
code = main()
print(json.dumps({"seconds": time.perf_counter() - start}))
sys.exit(code)
