"""A diff in each output format."""

import json

from .._compare import report
from .._compare.changes import Diff
from .._model.markers import Kind
from .output import Line, fits, markdown_text, print_markdown, print_table


def print_diff(diff: Diff, format: str) -> None:
    if format == "json":
        print(json.dumps(diff.to_dict(), indent=1))
        return
    rows, is_pair = report.rows(diff), len(diff.labels) == 2
    has_notes = any(row.note for row in rows)
    headers = ["kind", "path", *(diff.labels if is_pair else ["values"]), *([""] if has_notes else [])]
    lines = [
        Line(
            [
                row.kind.value,
                row.path,
                *(row.values if is_pair else [row.values]),
                *([row.note] if has_notes else []),
            ],
            "" if row.is_significant or row.kind is Kind.ROUNDING else "dim",
        )
        for row in rows
    ]
    text, table = (markdown_text, print_markdown) if format == "markdown" else (str, print_table)
    print(text(report.headline(diff)))
    if lines:
        print()
        if format == "markdown" or fits(headers, lines):
            table(headers, lines)
        else:
            # Narrow columns would break paths and versions in the middle.
            print_table(
                None,
                [Line([report.as_line(r, diff)], line.style) for r, line in zip(rows, lines, strict=True)],
            )
    for footnote in report.footnotes(diff):
        print(f"\n{text(footnote)}")
