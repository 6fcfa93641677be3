"""``call.py MODULE:FUNCTION [ARGUMENTS [RESULT]]`` calls a case. Both extras are JSON.

It also runs a case by hand, as in ``arena-broker run call.py programs_cases:graph``.
"""

import importlib
import json
import sys
from pathlib import Path
from unittest import SkipTest


def main(case, arguments="[]", result_path="/dev/stdout"):
    sys.path[0] = str(Path(__file__).resolve().parents[3])
    module, name = case.split(":")
    try:
        function = getattr(importlib.import_module(f"tests.frameworks.cuda.{module}"), name)
        result = {"value": function(*json.loads(arguments))}
    except SkipTest as reason:
        result = {"skipped": str(reason)}
    Path(result_path).write_text(json.dumps(result, default=repr) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
