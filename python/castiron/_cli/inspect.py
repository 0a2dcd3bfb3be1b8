"""Show every value's dtype, symbolic shape and users."""

import argparse
import json

from castiron import Error, _core
from castiron._cli.model import add_model_arguments, compile_options
from castiron._compile import source_to_inspect
from castiron._options import make_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--stage", default="imported", choices=list(_core.Stage.__members__))


def execute(arguments: argparse.Namespace) -> None:
    options = make_options(**compile_options(arguments))
    listing: list[bytes] = []
    failure = None
    try:
        _core.describe(*source_to_inspect(arguments.model), options, _core.Stage[arguments.stage], listing)
    except Error as error:
        failure = error
    lines = b"".join(listing).decode(errors="backslashreplace").splitlines()
    if arguments.json:
        print(json.dumps({"stage": arguments.stage, "lines": lines, "error": failure and str(failure)}))
    elif lines:
        print("\n".join(lines), flush=True)
    if failure:
        raise failure
