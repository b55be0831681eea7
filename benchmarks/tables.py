"""Markdown tables, printed row by row."""


class Table:
    """A table whose header is printed with the first row, so that an empty table prints nothing."""

    def __init__(self, *headings):
        self.headings = headings
        self.row_count = 0

    def print_row(self, *cells):
        if self.row_count == 0:
            print(f"\n{format_row(self.headings)}\n{'|---' * len(self.headings)}|")
        print(format_row(cells), flush=True)
        self.row_count += 1


def format_row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def format_shape(shape):
    return "×".join(map(str, shape))
