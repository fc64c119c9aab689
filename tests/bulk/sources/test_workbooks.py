"""A model gets what a reader of the sheet sees, and kept columns get the cells' values."""

import datetime
import io
from pathlib import Path

import pytest
import xlsxwriter

from stokehold import InvalidRequest
from stokehold.bulk.sources.isolated import sheets
from tests.bulk.alone import open_source, texts_of
from tests.bulk.documents import workbook
from tests.bulk.files import column
from tests.bulk.reading import open_input, read_rows, read_texts, rows_of, save

SAMPLES = Path(__file__).parent.with_name("workbooks")
MAY_6 = 45418


def written(fill):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        fill(book, lambda code: book.add_format({"num_format": code}))
    return file.getvalue()


def orders():
    """LibreOffice saved this workbook as the samples orders.xls and orders.ods."""

    def fill(book, style):
        book.add_worksheet("Empty")
        for name in ("May", "June"):
            sheet = book.add_worksheet(name)
            sheet.merge_range("B2:G2", f"Orders of {name}")
            sheet.write_row("B4", ["text", "rate", "zip", "price", "sum", "time"])
            for row in range(4, 8):
                cells = [
                    (0.125, "0.0%"),
                    (2134, "00000"),
                    (19.9, '"£"0.00'),
                    (1.1 + 2.2, "0.00"),
                    (1.5, "[h]:mm"),
                ]
                for at, (value, code) in enumerate(cells, 2):
                    sheet.write(row, at, value, style(code))
            sheet.merge_range("B5:B6", name)
            sheet.write_formula("B7", "=NA()", None, "#N/A")
            sheet.write("B8", 1984)

    return written(fill)


@pytest.mark.parametrize("name", ["orders.xlsx", "orders.xls", "orders.ods"])
def test_each_kind_of_workbook_reads_as_it_is_shown(tmp_path, name):
    path = save(tmp_path / name, orders()) if name.endswith("x") else SAMPLES / name
    rows = read_rows(path, template="{text} {rate} {zip} {price} {sum} {time}", keep="rate,zip,price")
    shown = " 12.5% 02134 £19.90 3.30 36:00"
    assert [row.get("input") or row["error"] for row in rows] == [
        text
        for month in ("May", "June")
        for text in (
            month + shown,
            month + shown,
            f"line 7 of {month}: text holds the error #N/A",
            "1984" + shown,
        )
    ]
    assert {(row["rate"], row["zip"], row["price"]) for row in rows} == {(0.125, 2134, 19.9)}


def test_numbers_whose_format_cannot_be_read_are_counted():
    input = open_input(SAMPLES / "rates.xlsb", template="{text} {rate}")
    assert [row["input"] for row in rows_of(input)] == ["a 0.125", "b 0.125"]
    assert input.notes == ["rates.xlsb: numbers sent as stored, as their format is unreadable: 2"]


FORMATTED = [
    (1984, "General", "1984"),
    (4111111111111111, "General", "4111111111111111"),
    (1.1 + 2.2, "General", "3.3"),
    (0.00001, "General", "0.00001"),
    (1e300, "General", "1E+300"),
    (True, "General", "TRUE"),
    (1, "General", "1"),
    (" as typed ", "General", " as typed "),
    ("abc", '"ID-"@', "ID-abc"),
    (2.5, "0", "3"),
    (2.5, "[$-409]0.00", "2.50"),
    (-1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(1,234.50)"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (0.75, "# ?/?", "3/4"),
    (MAY_6, "dd.mm.yyyy", "06.05.2024"),
    (MAY_6, "[$-409]d mmm yyyy", "6 May 2024"),
    (MAY_6, 14, "2024-05-06"),  # each reader's own short date
    (MAY_6 + 0.6, "yyyy-mm-dd hh:mm:ss", "2024-05-06 14:24:00"),
    (0.001, "mm:ss.0", "01:26.4"),
]


def test_a_number_as_the_input_is_its_shown_text(tmp_path):
    def fill(book, style):
        sheet = book.add_worksheet()
        sheet.write("A1", "text")
        for row, (value, code, _) in enumerate(FORMATTED, 1):
            sheet.write(row, 0, value, style(code))

    assert read_texts(save(tmp_path / "a.xlsx", written(fill))) == [shown for _, _, shown in FORMATTED]


def test_in_a_sheet_of_one_column_errors_and_merged_cells_are_rows(tmp_path):
    def fill(book, _):
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["text", "a"])
        sheet.write_formula("A3", "=NA()", None, "#N/A")
        sheet.write_formula("A4", "=A2", None, "")
        sheet.merge_range("A5:A6", "c")

    a, error, formula, *merged = read_texts(save(tmp_path / "a.xlsx", written(fill)))
    assert (a, error, merged) == ("a", "line 3: text holds the error #N/A", ["c", "c"])
    assert formula.startswith("line 4: text holds a formula with no saved value")


def test_an_error_in_a_kept_column_is_null_and_its_row_runs(tmp_path):
    path = save(tmp_path / "a.xlsx", workbook(A=[["text", "n"], ["a", 1], ["b", "#DIV/0!"]]))
    assert [(row["input"], row["n"]) for row in read_rows(path, keep="n")] == [("a", 1), ("b", None)]


def test_a_sheet_is_never_taken_for_batch_lines(tmp_path):
    path = save(tmp_path / "a.xlsx", workbook(A=[["custom_id", "body", "text"], ["a", "b", "c"]]))
    assert read_texts(path) == ["c"]


def test_a_header_of_two_rows_is_named_by_its_lower_one(tmp_path):
    def fill(book, _):
        sheet = book.add_worksheet()
        sheet.merge_range("A1:A2", "id")
        sheet.merge_range("B1:C1", "Ticket")
        sheet.write_row("B2", ["text", "tag"])
        sheet.write("A3", 7)
        sheet.merge_range("B3:C3", "wide")

    [row] = read_rows(save(tmp_path / "a.xlsx", written(fill)), template="{id} {text} {tag}")
    assert row["input"] == "7 wide wide"


def test_sheets_with_the_same_header_are_read_and_the_others_are_named(tmp_path):
    def fill(book, _):
        sheets = {
            "Old": [["id", "text"], [0, "hidden"]],
            "May": [["id", "text"], [1, "a"]],
            "Words": [["text", "meaning"], ["b", "c"]],
            "June": [["Text", "Id"], ["d", 2]],
        }
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        book.get_worksheet_by_name("May").activate()
        book.get_worksheet_by_name("Old").hide()

    input = open_input(save(tmp_path / "a.xlsx", written(fill)), keep="id")
    assert input.total == 2
    assert [(row["row"], row["id"], row["input"]) for row in rows_of(input)] == [(1, 1, "a"), (2, 2, "d")]
    assert input.notes == ["a.xlsx: read the sheet 'May', 'June', and not Old, Words"]


def test_cells_to_the_right_of_the_header_are_counted(tmp_path):
    rows = [["id", "text"], *[[n, "a"] for n in range(5)], [5, "b", None, "aside"], [None, None, "below"]]
    source = open_source(save(tmp_path / "a.xlsx", workbook(A=rows)))
    assert texts_of(source.batches(["text"])) == [*"aaaaa", "b"]
    assert source.notes() == ["a.xlsx: rows with unread cells right of the header: 2, from row 7"]


@pytest.mark.parametrize("name", ["orders.xls", "orders.ods"])
def test_cells_past_the_header_are_found_in_sheets_that_cannot_be_streamed(name):
    workbook = sheets._Workbook((SAMPLES / name).read_bytes())
    head = sheets._head(workbook, "May")
    assert sheets._table_in(workbook, "May", head)["strays"] == []
    assert sheets._table_in(workbook, "May", [row[:-1] for row in head])["strays"] == [5, 6, 7, 8]


def test_a_row_that_holds_the_inputs_name_does_not_become_the_header(tmp_path):
    rows = [["id", "type", "body"], ["a", "mail", "hi"], ["b", "text", "hello"], ["c", "mail", "bye"]]
    with pytest.raises(InvalidRequest, match=r"no column is called text.*\(columns: id, type, body\)"):
        read_rows(save(tmp_path / "a.xlsx", workbook(A=rows)))


def test_a_workbook_gives_the_sheet_with_the_inputs_column_and_its_cells_types(tmp_path):
    tickets = [
        ["Export of May"],
        [],
        ["Id", "Text", "day", "price", "code"],
        [1, "Help", datetime.date(2024, 5, 6), 1.5, "007"],
        [],
        [2, None, None, 2, "NA"],
    ]
    path = save(tmp_path / "a.xlsx", workbook(Cover=[["Read me"]], Tickets=tickets, Empty=[]))
    input = open_input(path, keep="id,day,price,code")
    first, second = rows_of(input)
    kept = {"id": 1, "day": "2024-05-06", "price": 1.5, "code": "007"}
    assert first == {"source": "a.xlsx", "row": 1, "input": "Help"} | kept
    assert (second["row"], second["error"]) == (2, "line 6: text is missing or null")
    assert input.notes == [
        "a.xlsx: the header is row 3; the rows above are skipped",
        "a.xlsx: read the sheet 'Tickets', and not Cover",
    ]


def test_a_folders_workbooks_are_read_on_request_and_a_damaged_one_is_one_failed_row(tmp_path):
    whole = workbook(A=[["text"], ["a"]])
    for name, content in {"a.xlsx": whole, "b.xlsx": whole[:500], "c.csv": "text\nc"}.items():
        save(tmp_path / name, content)
    input = open_input(tmp_path, format="excel")
    a, b = rows_of(input)
    assert (a["input"], b["source"], b["error"][:13]) == ("a", "b.xlsx", "it is damaged")
    assert input.left_out == {"c.csv": "it is read without --format excel"}


def test_a_workbook_is_resumed_and_updated(fleet, tmp_path):
    path, output = (
        save(tmp_path / "a.xlsx", workbook(A=[["id", "text"], [1, "a"], [2, "b"]])),
        tmp_path / "out",
    )
    options = {"model": "m", "task": "embed", "keep": "id"}
    fleet.client.run(path, output, limit=1, **options)
    assert fleet.client.run(path, output, **options).resumed == 1
    save(path, workbook(A=[["id", "text"], [0, "new"], [1, "a"], [2, "b"]]))
    summary = fleet.client.run(path, output, update=True, **options)
    assert (summary.resumed, summary.ok) == (2, 3)
    assert column(output, "id") == [0, 1, 2]
