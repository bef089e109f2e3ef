import html.parser

from IPython.core.formatters import DisplayFormatter

import nshenv
from support import capture

MARKUP = "<script>alert('&')</script>"


class Page(html.parser.HTMLParser):
    """The tags and the table rows of what IPython displays for a value."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.rows = set(), [[]]
        self.feed(DisplayFormatter().format(value)[0]["text/html"])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.rows += [[]] if tag in ("tr", "summary", "p") else []

    def handle_data(self, data):
        self.rows[-1].append(data)


def test_a_record_displays_as_tables_with_its_text_escaped():
    record = capture(params={MARKUP: MARKUP}, seed=3)
    page = Page(record)
    assert (
        "script" not in page.tags and [f"params.{MARKUP}", MARKUP] in page.rows and ["seed", "3"] in page.rows
    )
    assert ["python_packages.pydantic.version", record.python_packages["pydantic"].version] in page.rows
    assert Page(nshenv.EnvironmentConfig.empty()).rows == [[], ["field", "value"]]


def test_a_diff_displays_as_a_table_with_its_text_escaped():
    for name, value in (("a", 1), ("<i>b", MARKUP), ("c", 1)):
        nshenv.save(nshenv.EnvironmentConfig(schema_version=2, params={"note": value}), f"{name}.json")
    page = Page(nshenv.diff("a.json", "<i>b.json"))
    assert page.tags.isdisjoint({"script", "i"})
    assert page.rows[1:] == [
        ["1 significant difference between a and <i>b."],
        ["kind", "path", "a", "<i>b"],
        ["params", "params.note", "1", MARKUP],
    ]
    assert Page(nshenv.diff("a.json", "<i>b.json", "c.json")).rows[-1][-1] == f"a, c: 1; <i>b: {MARKUP}"
