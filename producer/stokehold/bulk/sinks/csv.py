"""One CSV file, written whole when the run ends.

CSV cannot tell a cut line from a whole one, or null from empty. So the rows are kept as JSONL in the run's
own folder, and that is what a run resumes from.
"""

import csv
import io
import json
import re
from typing import Any

from stokehold.bulk.batch import hash_column
from stokehold.bulk.column_types import exact_json
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.access import empty, put_in_place
from stokehold.bulk.sinks.jsonl import JsonlSink

# Text that already has apostrophes before a formula gets one more, so that a reader can undo this exactly.
_FORMULA = re.compile(r"'*(?:\s*[-=+@]|[\t\r\n])")
# Where Excel splits at semicolons it ignores our quotes, so a cell also starts after each of these.
# An item of a list, "- word", is left alone unless it has the marks of a call or a link.
_LIST_ITEM = r"[-+] [^\W\d][^(|!;\r\n]*+(?![(|!])"
_INNER_FORMULA = re.compile(rf"""([;\r\n])(?=[ \t"']*+(?!{_LIST_ITEM})[-=+@])""")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


class CsvSink(JsonlSink):
    def __init__(self, file: Location, state: Location) -> None:
        super().__init__(state / "rows.jsonl", state, is_strict=False)
        self._csv, self._formulas = file, 0

    def is_empty(self) -> bool:
        return not (self._csv.exists() and self._csv.fs.size(self._csv.path))

    def clear(self) -> None:
        super().clear()
        empty(self._csv)

    def finish(self, *, is_whole: bool) -> list[str]:
        super().finish(is_whole=is_whole)
        hashes = set(map(hash_column, self.origin.step_names))
        names = [name for name in self.schema.names if name not in hashes]
        with (
            self._file.open() as lines,
            self._csv.replacing(self.state, publish=put_in_place) as file,
            # Without the byte-order mark, Excel reads UTF-8 as the local code page.
            io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="") as text,
        ):
            table = csv.writer(text)
            table.writerow(map(self._cell, names))
            for record in map(json.loads, lines):
                table.writerow(self._cell(record[name]) for name in names)
        said = f"cells that a spreadsheet would run as formulas got an apostrophe first: {self._formulas:,}"
        return [said] if self._formulas else []

    def _cell(self, value: Any) -> str:
        if value is None:
            return ""
        text = value if isinstance(value, str) else exact_json(value).decode()
        safe = _INNER_FORMULA.sub(r"\1'", text)
        if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            safe = f"'{safe}"
        self._formulas += safe != text
        return safe
