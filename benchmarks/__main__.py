"""Run benchmark suites, and print their results as Markdown tables."""

import argparse
import re
import sys
import textwrap
import warnings

from benchmarks.baseline import compare_with_baseline
from benchmarks.options import Options
from benchmarks.requirements import skip_if_unavailable
from benchmarks.suites import SUITE_NAMES, load_suite

EXAMPLES = """\
examples:
  python -m benchmarks cp tucker:hooi --cases amino
  python -m benchmarks timing --baseline HEAD~1
  python -m benchmarks reliability --baseline HEAD~1
"""


def format_suite_list():
    lines = ["suites, and their tables:"]
    for name in SUITE_NAMES:
        suite = load_suite(name)
        description = f"{suite.__doc__.splitlines()[0]} [{', '.join(suite.TABLES)}]"
        lines += textwrap.wrap(
            description, 100, initial_indent=f"  {name:16}", subsequent_indent=" " * 18
        )
    lines.append(f"  {'timing':16}Every suite that --baseline can time.")
    return "\n".join(lines)


def build_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"{format_suite_list()}\n\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "suites", nargs="+", metavar="SUITE", help="a suite, or one of its tables as SUITE:TABLE"
    )
    parser.add_argument(
        "--cases",
        type=parse_pattern,
        default="",
        metavar="PATTERN",
        help="run only the cases whose name matches this regular expression",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed of synthetic data, or the first of a range"
    )
    parser.add_argument(
        "--count",
        type=parse_positive_integer,
        help="the number of random problems per row (default: as in the documented table)",
    )
    parser.add_argument(
        "--baseline",
        metavar="REVISION",
        help="compare the working tree with this git revision instead of the peers; "
        "the exit status is 1 if a case is over 10%% slower or a problem is lost",
    )
    parser.add_argument("--verbose", action="store_true", help="print the evidence for a rank")
    return parser


def parse_pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"invalid regular expression {text!r}: {error}") from None


def parse_positive_integer(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_selection(parser, specifiers):
    """Return the (suite name, table name) pairs that the SUITE and SUITE:TABLE arguments select."""
    selection = []
    for specifier in specifiers:
        if specifier == "timing":
            names = [name for name in SUITE_NAMES if hasattr(load_suite(name), "WORKLOADS")]
            selection += parse_selection(parser, names)
            continue
        suite_name, _, table_name = specifier.partition(":")
        if suite_name not in SUITE_NAMES:
            parser.error(f"unknown suite {suite_name!r}: expected one of {', '.join(SUITE_NAMES)}")
        tables = load_suite(suite_name).TABLES
        if table_name and table_name not in tables:
            parser.error(f"unknown table {specifier!r}: expected one of {', '.join(tables)}")
        selection += [(suite_name, name) for name in tables if table_name in ("", name)]
    return list(dict.fromkeys(selection))


def main():
    parser = build_parser()
    arguments = parser.parse_args()
    selection = parse_selection(parser, arguments.suites)
    options = Options(arguments.cases, arguments.seed, arguments.count, arguments.verbose)
    warnings.simplefilter("ignore")
    if arguments.baseline:
        return compare_with_baseline(arguments.baseline, selection, options)
    for suite_name, table_name in selection:
        with skip_if_unavailable(f"{suite_name}:{table_name}"):
            load_suite(suite_name).TABLES[table_name](options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
