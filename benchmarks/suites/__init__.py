"""One benchmark suite per subject.

A suite is a module whose first docstring line appears in --help. It defines:

- TABLES, a dict from a table name to `print_table(options)`.
- Optionally WORKLOADS, a dict from a case name to `prepare(seed)`, which builds the data and
  returns the function that --baseline times.
- Optionally COMPARISONS, a dict from a table name to `compare(workers, options)`, which prints
  that table for --baseline and returns a `baseline.ComparisonResult`.

A baseline process imports these modules with an older polyad. So they use only public names at
import time and in workloads, and import peer libraries on first use.
"""

from importlib import import_module

SUITE_NAMES = (
    "cp",
    "nonnegative",
    "missing",
    "tucker",
    "losses",
    "parafac2",
    "arrays",
    "clustering",
    "bounds",
    "proof",
    "rank",
    "intervals",
    "interfaces",
    "large",
    "gpu",
    "memory",
    "reliability",
    "bound_validity",
    "ding",
)


def load_suite(name):
    return import_module(f"benchmarks.suites.{name}")
