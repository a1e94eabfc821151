import pytest

from bptt_engine.errors import DataError
from tests.engine.tables.reading import cells, read, times

ROWS = ["2024-03-01 00:00,1200.5,-3", "2024-03-01 01:00,980,4.25", "2024-03-01 02:00,1400,0"]
HEADER = "time,load,°C"
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "clean": CLEAN,
    "no final newline": CLEAN.strip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(" ", "T").replace(",", "   "),
    "decimal comma": GERMAN,
    "decimal comma and thousands": GERMAN.replace("1200", "1.200").replace("1400", "1.400"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("1400", '"1,400"'),
    "thousands by spaces": GERMAN.replace("1200", "1\xa0200").replace("1400", "1 400"),
    "sep line": "sep=;\n" + GERMAN,
    "quoted, with spaces": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "titles": "Load report, March\nMade by the meter\n\n" + CLEAN,
    "padded titles": "Load report,,\nStation,12,\n,,\n" + CLEAN,
    "comments": "# one, two, three\n" * 300 + CLEAN.replace(ROWS[1], "# a remark, in passing\n" + ROWS[1]),
    "commented header": "# " + CLEAN,
    "table above": "lat,lon,height\n52.5,13.4,38\n\n" + CLEAN,
    "units row": CLEAN.replace(HEADER, HEADER + "\nUTC,kW,deg"),
    "units row of dashes": CLEAN.replace(HEADER, HEADER + "\n,-,-"),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "blank columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing separators on rows": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "joined files": "\n".join([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "joined files from Excel": "\n".join(
        f'\N{BYTE ORDER MARK}"time"{HEADER.removeprefix("time")}\n{row}' for row in ROWS
    ),
    "total": CLEAN + "Total,3580.5,1.25\n",
    "footnote": CLEAN + "\nSource: the meter\n",
    "newest first": "\n".join([HEADER, *ROWS[::-1]]),
    "row numbers": "".join(f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    "brackets": CLEAN.replace(",-3", ",(3)"),
    "minus sign": CLEAN.replace(",-3", ",\N{MINUS SIGN}3"),
    "units in cells": CLEAN.replace("1200.5", "1200.5 kW").replace("980", "980 kW").replace("1400", "1400 kW"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name):
    reading = read(SAVED[name])
    assert reading.spec.targets == ["load", "°C"]
    assert (cells(reading, "load"), cells(reading, "°C")) == ([1200.5, 980, 1400], [-3, 4.25, 0])
    assert times(reading) == [f"2024-03-01T0{hour}:00:00Z" for hour in range(3)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y\n2,5\n3,25\n", [2.5, 3.25]),
        ("y\n2,5\n3\n4\n", [2.5, 3, 4]),
        ("y\n1.234\n5.678\n", [1.234, 5.678]),
        ('y\n955\n987\n"1,020"\n', [955, 987, 1020]),
        ('y\n"12,34,567.5"\n', [1234567.5]),
        ("y\n1'200.5\n", [1200.5]),
        ("y\n$5\n-$6.5\n", [5, -6.5]),
        ('y\n" $  1,200.50 "\n $(6.50)\n $ -   \n', [1200.5, -6.5, 0]),
        ("y\nCHF 1'200.50\nCHF -3.00\n", [1200.5, -3]),
        ("y;z\n1.200,50 kr.;1\n", [1200.5]),
        ("y,z\n9V,1\n12V,1\n", [9, 12]),
        ("y\n12\n13\n12.125\n", [12, 13, 12.125]),
        ("y,z\n955,1\n987,1\n1.125,1\n", [955, 987, 1.125]),
        ("kind,y\na,1\nb,2\nRunning total,3\n", [1, 2, 3]),
        ("y;z\n955;1\n987;1\n1.020;1\n", [955, 987, 1020]),
        ("y\n45%\n1e1%\n", [45, 10]),
        ('y\n1\n""\n\nNA\n?\nnull\nunavailable\n#N/A\nNaN\n2\n', [1, *[None] * 7, 2]),
        ("Report\n\ny\n1\n", [1]),
        ("1.5\n2.5\n", [1.5, 2.5]),
        ({"y": ["1.5", 2, None, "n/a", float("nan"), 1.234]}, [1.5, 2, None, None, None, 1.234]),
        ({"y": [10**30]}, [1e30]),
    ],
)
def test_numbers(body, expected):
    reading = read(body)
    assert cells(reading, reading.spec.targets[0]) == expected


def test_a_padded_title_is_no_header():
    reading = read("Report,,\n1.5,2,3\n4,5,6\n")
    assert (cells(reading, "column_1"), reading.notes) == ([1.5, 4], ["Skipped line 1: above the table."])


def test_missing_values_match_as_text_and_as_numbers():
    assert cells(read("y;z\n-200,0;1\nerr;1\n2,5;1\n", missing_values=["-200", "err"]), "y") == [None, None, 2.5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y\n1\nbroken\n3\n", "Line 3, column 'y', has 'broken'"),
        ("y\nbroken\n2\n3\n", "Line 2, column 'y', has 'broken'"),
        ("note,y\na,broken\nb,2\nc,3\n", "Line 2, column 'y', has 'broken'"),
        ("note,y\na,1\n\nb,broken\nc,3\nd,4\n", "Line 4, column 'y', has 'broken'"),
        ("y\n10\n1O\n30\n", "'1O'"),
        ("y\n5 kB\n6 kB\n3 MB\n", "'3 MB'"),
        ("y\n950\n1.02 K\n1.10 K\n", "'950'.*in 'K'"),
        ("y\n" + "".join(f"{n}.5 ms\n{n}.5 s\n{n}.5 µs\n" for n in range(3)), "'0.5 s'.*in 'ms'"),
        ("y\n(3\n4\n5\n", r"'\(3'"),
        ("y\tz\n955\t1\n987\t1\n1.020\t1\n", "'1.020'.*decimal_mark"),
        ("y;z\n12;1\n13;1\n12.125;1\n", "'12.125'.*decimal_mark"),
        ("{'y': 1}\n{'y': 2}\n", "is JSON"),
        ("y;z\n1.5;1\n2,5;1\n3.5;1\n", "'2,5'"),
        ("y\n1\ninf\n", "Line 3.*not finite"),
        ("y\n1e999\n", "not finite"),
        ({"y": [1, float("inf")]}, "Row 2.*not finite"),
        ({"y": [1, 10**400]}, "Row 2.*not finite"),
        ({"y": [1.0, "broken"]}, "Row 2, column 'y', has 'broken'"),
        ('a,y\nx,"1,234"\nx,"5,678"\n', "'1,234'.*decimal_mark"),
        ("a;y\nx;1.234\nx;5.678\n", "'1.234'.*decimal_mark"),
        ("a,y\nx,1\nx,1,200\nx,3\nx,4\n", "Line 3 has more cells"),
        ("time,y\n2024-01-01,2,5\n2024-01-02,3,5\n", "Line 2 has more cells"),
        ('y,note\n1,a\n2,"b\n3,c\n', "Line 3 opens a quote"),
        ("y,y\n1,2\n", "2 columns 'y'"),
        ("time,y\n", "no rows"),
        ('[{"y": 1}]', "application/json"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 values, but 'a' has 2"),
        ([1, 2], "Row 1 is 1, not an object"),
        ({"count": 1, "rows": [{"y": 1}]}, "nests its rows under 'rows'"),
    ],
)
def test_a_faulty_or_ambiguous_table_is_refused_with_its_cell(body, message):
    with pytest.raises(DataError, match=message):
        read(body)


def test_a_later_chunk_keeps_the_first_ones_decimal_mark():
    german, english = read("y;z\n1,5;1\n").spec, read("y,z\n1.5,1\n").spec
    assert [cells(read("y;z\n1.234;1,234\n", german), name) for name in "yz"] == [[1234], [1.234]]
    assert [cells(read('y,z\n1.234,"1,234"\n', english), name) for name in "yz"] == [[1.234], [1234]]
    assert cells(read({"y": 1.234, "z": 1}, german), "y") == [1.234]


def test_a_later_chunk_cannot_change_a_unit():
    spec = read("y\n5 kB\n").spec
    assert cells(read("y\n6 kB\n7\n8\n", spec), "y") == [6, 7, 8]
    with pytest.raises(DataError, match=r"'3 MB'.*in 'kB'"):
        read("y\n3 MB\n", spec)
