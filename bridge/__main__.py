"""Describe this installation of jaxbridge, then check and time it. Exits with 1 if anything fails."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from jaxbridge._selfcheck import survey, text


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxbridge", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json, output = parser.parse_args().json, sys.stdout
    report: dict[str, object] = {}
    # Whatever a library prints as it loads must not spoil the report.
    with redirect_stdout(sys.stderr):
        for name, section in survey.sections():
            report[name] = section
            if not as_json:
                # At once, in case a broken library goes on to crash the process.
                print(*text.render(name, section), sep="\n", end="", file=output, flush=True)
    if as_json:
        print(json.dumps(report, indent=1))
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
