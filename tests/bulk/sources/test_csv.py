import re

import pytest

from stokehold import InvalidRequest
from tests.bulk.reading import open_input, read_rows, read_texts, rows_of, save


@pytest.mark.parametrize(
    "saved",
    [
        "id,type,body\n1,mail,hi\n2,mail,yes\n3,text,hello there\n4,mail,no\n5,mail,bye\n",
        "id,type,body\n\nc,text,hello there\nd,mail,no\n",
        "id,type\nc,text,hello there\nd,mail,no\n",
        "body\nhello\ntext\nbye\n",
        "body\nred,text\nblue,green\n",
    ],
)
def test_a_row_that_holds_the_inputs_name_does_not_become_the_header(tmp_path, saved):
    with pytest.raises(InvalidRequest, match=r"no column is called text.*\(columns: (id, type|body)"):
        read_rows(save(tmp_path / "a.csv", saved))


@pytest.mark.parametrize(
    "title",
    [
        "Tickets\n",
        "Tickets, May\n",
        ",Ticket,\n",
        "Tickets,,\n,,\n",
        "# text\n# input\n",
        "All tickets\nExported,2024-05-06\n\n",
        "Of Monday, 6 May, by hand\n\n",
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_title_is_skipped_for_its_shape(tmp_path, title, delimiter):
    saved = title + "id,body,tag\n1,a,x\n2,b,y\n"
    path = save(tmp_path / "a.csv", re.sub(",(?! )", delimiter, saved))
    assert read_texts(path, column="body") == ["a", "b"]
    with pytest.raises(InvalidRequest, match=r"\(columns: id, body, tag\)"):
        read_rows(path)


@pytest.mark.parametrize(
    ("saved", "texts"),
    [
        ("Reviews of May\n\ntext\na\nb\n", ["a", "b"]),
        ("text\n\nHello, world\nGood day, all\n", ["Hello, world", "Good day, all"]),
        ("text\nred,text\nblue,green\n", ["red,text", "blue,green"]),
        ("# Exported today\ntext\na\n", ["a"]),
        ("sep=,\ntext\na\n", ["a"]),
        ("Who,,,What\nid,name,tag,text\n1,Al,x,a\n", ["a"]),
        (",text\nx,a\ny,b\n", ["a", "b"]),
        ("name, text\nAl,a\nBo,b\n", ["a", "b"]),
        ("id;price, net;text\n1;3,5;a\n", ["a"]),
        ("Reviews of May\n\nid,text\n", []),
    ],
)
def test_a_narrow_header_is_not_taken_for_a_title(tmp_path, saved, texts):
    assert read_texts(save(tmp_path / "a.csv", saved)) == texts


@pytest.mark.parametrize(("rest", "count"), [("x,text,b\n", 2), ("id,text,tag\ny,b,c\n", 3)])
def test_rows_above_a_wider_line_are_no_title(tmp_path, rest, count):
    texts = read_texts(save(tmp_path / "a.csv", "id,text\n1,a\n\n" + rest))
    assert (texts[0], len(texts)) == ("a", count)


def test_a_named_delimiter_settles_that_one_word_is_a_title(tmp_path):
    assert read_texts(save(tmp_path / "a.csv", "Text\nname,text\nAl,a\n"), delimiter=",") == ["a"]


def test_a_row_that_looks_like_a_header_stays_a_row(tmp_path):
    lines = [f"{n},t{n},{'red;text;blue;green' if n == 5 else 'red'}" for n in range(1, 9)]
    source = save(tmp_path / "a.csv", "\n".join(["id,text,tags", *lines]))
    assert read_texts(source) == [f"t{n}" for n in range(1, 9)]


@pytest.mark.parametrize("place", [0, 19])
@pytest.mark.parametrize("header", ["id,text", "text"])
def test_a_text_with_semicolons_changes_neither_header_nor_delimiter(tmp_path, header, place):
    texts = [f"t{n}" for n in range(20)]
    texts[place] = "tags: chat; prompt; llm"
    lines = [f"{n},{text}" for n, text in enumerate(texts)] if "," in header else texts
    assert read_texts(save(tmp_path / "a.csv", "\n".join([header, *lines]))) == texts


@pytest.mark.parametrize("saved", ['id,text\n1,"a\n2,b\n3,c', 'id,text\n1,"a\n2,b\n3,"c"\n4,d\n'])
def test_a_quote_that_swallows_lines_is_refused_with_its_line(tmp_path, saved):
    with pytest.raises(InvalidRequest, match=r"a\.csv: a quote in the row on line 2 does not close"):
        read_rows(save(tmp_path / "a.csv", saved))


def test_a_broken_quote_within_one_line_fails_only_its_row(tmp_path):
    source = save(tmp_path / "a.csv", 'id,text\n1,"Hi" she said\n2,a 12" pipe\n3,"cut')
    first, second, third = read_texts(source)
    assert first.startswith("line 2: a quote does not close")
    assert second == 'a 12" pipe'
    assert third.startswith("line 4: a quote does not close")


def tsv(layout, texts):
    return "\n".join(layout.format(id=id, text=text) for id, text in [("id", "text"), *enumerate(texts)])


LAYOUTS = ["{id}\t{text}", "{text}\t{id}", "{id}\t{text}\ttag"]


@pytest.mark.parametrize("layout", ["{text}", *LAYOUTS])
@pytest.mark.parametrize("others", [[], ['"Hi" she said', 'say "no"', "plain"], ['"never closed']])
def test_a_tsv_cell_loses_only_quotes_that_enclose_it_whatever_the_other_rows_hold(tmp_path, layout, others):
    path = save(tmp_path / "a.tsv", tsv(layout, [*others, '"quoted whole"', '"a ""b"""', *others]))
    assert read_texts(path) == [*others, "quoted whole", 'a "b"', *others]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quotes_do_not_join_whole_rows_of_a_tsv(tmp_path, layout):
    texts = ['"Never, she said', "plain", 'a pipe of 12"']
    input = open_input(save(tmp_path / "a.tsv", tsv(layout, texts)))
    assert [row["input"] for row in rows_of(input)] == texts
    assert input.notes == ["a.tsv: lines 2 to 4 are a row each; with the format csv, quotes would join them"]


@pytest.mark.parametrize(
    ("saved", "texts"),
    [
        ('id\ttext\r\n1\t"""Hi"" she said"\r\n2\t"two\nlines"\r\n', ['"Hi" she said', "two\nlines"]),
        ('id\ttext\n1\t"a, b"\n2\t"a\tb"\n', ["a, b", "a\tb"]),
        ('"text"\n"two\nlines"\n', ["two\nlines"]),
    ],
)
def test_a_tsv_that_a_spreadsheet_quoted_loses_its_quotes(tmp_path, saved, texts):
    assert read_texts(save(tmp_path / "a.tsv", saved)) == texts


@pytest.mark.parametrize(
    ("saved", "cell"), [('text\n"if a:\nb"\n', "if a:\nb"), ('id\ttext\n1\t"if a:\n\tb"\n', "if a:\n\tb")]
)
def test_the_format_settles_lines_that_may_be_one_cell_or_several_rows(tmp_path, saved, cell):
    path = save(tmp_path / "a.tsv", saved)
    with pytest.raises(InvalidRequest, match="lines 2 to 3 may hold one quoted cell, or a row each"):
        read_rows(path)
    assert read_texts(path, format="csv") == [cell]
    assert read_texts(path, format="tsv") == ['"if a:', 'b"']


@pytest.mark.parametrize(("delimiter", "saved"), [(":", "id:text\n1:a,b\n"), ("tab", "id\ttext\n1\ta,b\n")])
def test_the_delimiter_can_be_named(tmp_path, delimiter, saved):
    assert read_texts(save(tmp_path / "a.csv", saved), delimiter=delimiter) == ["a,b"]


def test_a_header_that_splits_in_two_ways_needs_the_delimiter(tmp_path):
    source = save(tmp_path / "a.csv", "text;size,input\na;b,c\n")
    with pytest.raises(InvalidRequest, match="line 1 splits at ',' or at ';': name the delimiter"):
        read_rows(source)
    assert [read_texts(source, delimiter=delimiter) for delimiter in ";,"] == [["a"], ["c"]]


@pytest.mark.parametrize("delimiter", ["", ";;", '"', "\n"])
def test_a_delimiter_is_one_ordinary_character(tmp_path, delimiter):
    with pytest.raises(InvalidRequest, match="give one character"):
        read_rows(save(tmp_path / "a.csv", "text\na\n"), delimiter=delimiter)


def test_a_delimiter_that_would_have_no_effect_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="delimiter is for CSV files"):
        read_rows(save(tmp_path / "a.txt", "id;text\n1;a\n"), delimiter=";")


def test_a_header_may_have_a_name_of_two_lines(tmp_path):
    assert read_texts(save(tmp_path / "a.csv", '"long\nname",text\n1,a\n')) == ["a"]


def test_a_quote_left_open_in_the_header_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="a quote in the header, on line 1, does not close"):
        read_rows(save(tmp_path / "a.csv", 'text,"size\na,1\nb,"2"\nc,3\n'))


def test_a_byte_that_is_not_text_fails_its_row_only_in_a_column_that_is_used(tmp_path):
    source = save(tmp_path / "a.csv", b"id,text,note\n1,a,caf\xe9\n2,caf\xe9,b\n")
    good, bad = read_rows(source, keep="id")
    assert (good["input"], bad["id"], bad["error"][:21]) == ("a", "2", "the text is not UTF-8")


def test_lines_that_are_not_rows_are_named(tmp_path):
    input = open_input(save(tmp_path / "a.csv", "Monday's export\n\nid,text\n1,a\n,\n\n2,b\n , \n"))
    assert [row["input"] for row in rows_of(input)] == ["a", "b"]
    assert input.notes == [
        "a.csv: the header is on line 3; what is above it is left out",
        "a.csv: rows of empty cells left out: 2, from line 5",
    ]


@pytest.mark.parametrize(
    "cell", ["x" * 9 * 2**20, '"' + ("x" * 1023 + "\n") * 9 * 2**10 + '"'], ids=["one", "many"]
)
def test_a_row_over_the_limit_is_named_with_the_limit(tmp_path, cell):
    with pytest.raises(InvalidRequest, match="row 2, on line 4, is over the limit of 8 MiB"):
        read_rows(save(tmp_path / "a.csv", f"id,text\n1,a\n\n2,{cell}\n3,c\n"))


def test_a_row_under_the_limit_is_whole(tmp_path):
    text = "x" * 7 * 2**20
    assert read_texts(save(tmp_path / "a.csv", f"id,text\n1,{text}\n")) == [text]


def test_a_kept_column_must_be_the_only_one_of_its_name(tmp_path):
    with pytest.raises(InvalidRequest, match="two columns are called 'id'"):
        read_rows(save(tmp_path / "a.csv", "id,id,text\n1,2,a\n"), keep="id")
