import pytest

from outsize.utils.tables import read_table


def table_of(text, **options):
    return read_table(
        [text], "t.csv", 200_000, is_header=lambda keys: "text" in keys, wanted="text", **options
    )


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    "title", ["", "sep=;\n", "Tickets, March\n\n", "x" * 140_000 + "\n"], ids=len
)
def test_the_header_and_delimiter_are_found(title, delimiter):
    text = title + 'Ticket No~Text\n1~"a, b; c\nd"\n~\nTicket No~Text\n2\n'.replace("~", delimiter)
    table = table_of(text)
    assert (table.column_names, table.delimiter) == (["Ticket No", "Text"], delimiter)
    assert list(table.records()) == [
        (1, {"ticket_no": "1", "text": "a, b; c\nd"}, None),
        (2, {"ticket_no": "2"}, None),
    ]


def test_stray_quotes_in_a_tsv_are_text():
    table = table_of('text\n"Hi" she said\n"Never closed\nHello, you\n"a ""b""\nc"\n', is_tsv=True)
    cells = [cell for row in table.rows for cell in row.cells]
    assert cells == ['"Hi" she said', '"Never closed', "Hello, you", 'a "b"\nc']
