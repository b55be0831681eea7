"""The command-line options that every suite receives."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    case_pattern: re.Pattern
    seed: int
    count: int | None
    is_verbose: bool

    def is_selected(self, case_name):
        return self.case_pattern.search(case_name) is not None

    def select_cases(self, cases):
        """Return the (name, case) items of the dict `cases` whose name matches --cases."""
        return [(name, case) for name, case in cases.items() if self.is_selected(name)]

    def get_seeds(self, default_count):
        return range(self.seed, self.seed + (self.count or default_count))
