"""Files as people and their programs save them."""

import datetime
import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers import ROWS, bad_rows, jsonl, numbered, places, read, reader_of, rows_in, save

from tunestream.data.reading import json_files, text
from tunestream.data.rows import Passage
from tunestream.errors import InputError

LINES = jsonl(ROWS).decode()
CSV = pd.DataFrame(ROWS).to_csv(index=False, lineterminator="\n")
TSV = pd.DataFrame(ROWS).to_csv(index=False, lineterminator="\n", sep="\t")
HEADER, BODY = CSV.split("\n", 1)

SAME_ROWS = {
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "old mac.jsonl": LINES.replace("\n", "\r"),
    "no mark.tsv": TSV.encode("utf-16-le"),
    "big endian.jsonl": LINES.encode("utf-16-be"),
    "blank rows.csv": "\n" + CSV.replace("007\n", "007\n\n   \n,\n") + ",\n,\n",
    "title.csv": "Ferry answers, by the help desk\n\n" + CSV,
    "details.csv": "Exported,2031-04-05\nBy,desk\n\n" + CSV,
    "group names.csv": "Asked,Given\n" + CSV,
    "spaces in names.csv": " prompt ,completion \n" + BODY,
    "space after separator.csv": CSV.replace("?,", "?, ").replace("prompt,", "prompt, "),
    "empty last column.csv": CSV.replace("\n", ",\n"),
    "two files joined.csv": CSV.replace("007\n", f"007\n\ufeff{HEADER}\n"),
    "two files joined.jsonl": "\ufeff" + LINES.replace("}\n{", "}\n\ufeff{"),
    "two files joined.json": json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:], indent=1),
    "trailing commas.jsonl": LINES.replace("\n", ",\n"),
    "pandas columns.json": pd.DataFrame(ROWS).to_json(),
    "pandas index.json": pd.DataFrame(ROWS).to_json(orient="index"),
    "pandas split.json": pd.DataFrame(ROWS).to_json(orient="split"),
    "lists.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "splits.json": json.dumps({"test": numbered(9), "train": ROWS}),
    "lines.json": LINES,
    "lines.txt": LINES,
    "lines.csv": LINES,
    "lines.parquet": LINES,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "table.txt": CSV,
    "wrapped.json": json.dumps({"code": 200, "message": "OK", "data": ROWS}),
    "two arrays.json": json.dumps({"links": [{"rel": "next"}] * 99, "found": ROWS}),
    "table.xls": TSV,
    "tabs.csv": TSV,
    "commas.tsv": CSV,
    "not packed.jsonl.gz": LINES,
    "export [1].JSONL": LINES,
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_it_gives_the_rows_of_the_clean_file(tmp_path, name):
    assert read(save(tmp_path / name, SAME_ROWS[name])) == ROWS


BROKEN = {
    "joined.jsonl": (LINES.replace("}\n{", "}{", 1), ":1: .*a second row on the line"),
    "dumped twice.jsonl": ("\n".join(map(json.dumps, LINES.splitlines())), ":1: .*json.dumps twice"),
    "fenced.csv": (f"```csv\n{CSV}```\n", ":6: it has 1 field"),
    "fenced.jsonl": (f"```jsonl\n{LINES}```\n", ":1: .*code fence"),
    "fenced.txt": (f"```jsonl\n{LINES}```\n", ":1: .*code fence"),
    "fenced.json": (f"```json\n{json.dumps(ROWS, indent=1)}\n```", ":1: .*code fence"),
    "comment.json": ("// Exported rows\n" + json.dumps(ROWS), ":1: .*a comment"),
    "commas.json": (json.dumps(ROWS, indent=1).replace("\n]", ",\n]"), ":14: .*a comma before the closing"),
    "table.jsonl": (CSV, ":1: .*not valid JSON.*prompt,completion.*format: csv"),
    "prose.csv": ("It was late.\nWe left, and so did they.\nIt rained, hard, all night.\n", ".*format: text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_not_repaired_and_the_cause_is_named(tmp_path, name):
    content, cause = BROKEN[name]
    try:
        told = ": ".join(next(iter(bad_rows(save(tmp_path / name, content)).items())))
    except InputError as error:
        told = str(error)
    assert re.search(name + cause, told, re.DOTALL)


def test_the_format_can_be_named(tmp_path):
    assert read(save(tmp_path / "a.jsonl", CSV), load={"format": "csv"}) == ROWS
    for content in (LINES, CSV, "<html>Hi</html>"):
        assert read(save(tmp_path / "a.csv", content), load={"format": "text"}) == [{"text": content}]
    with pytest.raises(InputError, match="Give jsonl, json"):
        read(tmp_path / "a.csv", load={"format": "jsonll"})


@pytest.mark.parametrize(("alias", "key"), [("delimiter", "sep"), ("names", "column_names")])
def test_an_alias_of_datasets_does_not_bring_in_its_type_inference(tmp_path, alias, key):
    with pytest.raises(InputError, match=f"Write load.{key}"):
        read(save(tmp_path / "a.csv", CSV), load={alias: ","})


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a"])
@pytest.mark.parametrize(
    "row",
    [
        {**ROWS[0], "pages": [{"text": "One."}, {"text": "Two."}]},
        {**ROWS[0], "data": [{"id": 1}]},
        {"text": "Hi", "spans": [{"start": 0}]},
    ],
)
def test_a_file_of_one_row_is_one_row(tmp_path, name, row):
    assert read(save(tmp_path / name, jsonl([row]))) == [row]


def test_a_line_of_json_lines_is_a_row_whatever_its_names(tmp_path):
    for row in ({"frage": "Wo?", "belege": ROWS}, {"words": ["a", "b"], "tags": [0, 1]}):
        assert read(save(tmp_path / "a.jsonl", jsonl([row]))) == [row]
    assert read(save(tmp_path / "a.jsonl", jsonl([{"belege": ROWS}])), load={"field": "belege"}) == ROWS


@pytest.mark.parametrize("value", [{"a": numbered(9), "b": ROWS}, {"text": "Hi", "b": [{"label": "x"}]}])
def test_json_that_leaves_its_rows_open_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r'"b".*load: \{field: '):
        read(path := save(tmp_path / "a.json", json.dumps(value)))
    assert read(path, load={"field": "b"}) == value["b"]


def test_of_two_sheets_of_rows_neither_is_left_out_unasked(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame(numbered(9)).to_excel(book, sheet_name="May", index=False)
        pd.DataFrame(ROWS).to_excel(book, sheet_name="June", index=False)
    with pytest.raises(InputError, match='"May" or "June"'):
        read(path)
    assert read(path, load={"sheet": "June"}) == ROWS


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("age,income,2020,2021", ["31,2020,2020,5", "45,900,7,8"]),
        ("1,2,total", ["3,4,7", "1,1,2"]),
        ("name,city,2020,2021", ["Ann,Oslo,3,4", "Bo,Rome,5,6"]),
        ("country,2020-01,1/22/20", ["Peru,3,4"]),
    ],
)
def test_a_header_may_hold_numbers(tmp_path, header, body):
    rows = [dict(zip(header.split(","), line.split(","), strict=True)) for line in body]
    assert read(save(tmp_path / "a.csv", "\n".join([header, *body]))) == rows


@pytest.mark.parametrize(
    "content", ["seats,12\ndoors,4\nwheels,6\n", "1,cat\n2,dog\n", "When did it sink?,1912\n"]
)
def test_a_first_row_of_words_and_numbers_like_the_others_is_a_row(tmp_path, content):
    rows = [dict(zip(NUMBERED, line.split(","), strict=True)) for line in content.splitlines()]
    assert read(save(tmp_path / "a.csv", content)) == rows


def test_a_header_longer_than_the_sample(tmp_path):
    row = {**ROWS[1], **{f"a rather long name {number:060}": "1" for number in range(4000)}}
    assert read(save(tmp_path / "a.csv", table_of([row] * 2, "csv"))) == [row] * 2


def test_pyarrow_would_drop_a_misplaced_quote_and_join_rows():
    import pyarrow.csv

    table = pyarrow.csv.read_csv(io.BytesIO(b'a,b\n"Say "so" now",1\n"open,2\n"three",3\n'))
    assert table["a"].to_pylist() == ['Say so" now"', 'open,2\nthree"']


PAIR, NUMBERED = ("prompt", "completion"), ("column1", "column2")


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("Why?,Because.\nHow?,Slowly.\n", NUMBERED, [("Why?", "Because."), ("How?", "Slowly.")]),
        ("lost card,card\nnew pin,card\n", NUMBERED, [("lost card", "card"), ("new pin", "card")]),
        ("Frage;Antwort\nWie, bitte?;So, und so.\n", ("Frage", "Antwort"), [("Wie, bitte?", "So, und so.")]),
        ("Meine Liste\nFrage;Antwort\nWie?;So.\n", ("Frage", "Antwort"), [("Wie?", "So.")]),
        ('text\n"One, two"\nThree; four\n', ("text",), [("One, two",), ("Three; four",)]),
        ("text\nOne, two\nThree, four, five\n", ("text",), [("One, two",), ("Three, four, five",)]),
        ('"text","label"\n"1","Fine","good"\n', ("column1", "text", "label"), [("1", "Fine", "good")]),
        (",text\n0,One.\n1,Two.\n", ("column1", "text"), [("0", "One."), ("1", "Two.")]),
        ('prompt, completion\nWhy?,"So, so"\nHow?, So\n', PAIR, [("Why?", "So, so"), ("How?", "So")]),
        (
            'prompt,completion\n"A\n\\"b\\", c","C:\\\\d"\nE,"F:\\temp"\n',
            PAIR,
            [('A\n"b", c', "C:\\d"), ("E", "F:\\temp")],
        ),
        ("prompt,completion\n007,1.10\n1e5,TRUE\n", PAIR, [("007", "1.10"), ("1e5", "TRUE")]),
        ("text,text\nOne.,Two.\n", ("text", "text_2"), [("One.", "Two.")]),
        ('prompt,completion\nShe said "stop",A 5" disk\n', PAIR, [('She said "stop"', 'A 5" disk')]),
        ('prompt\tcompletion\n"Stop"\tGo\nA\tB\n', PAIR, [('"Stop"', "Go"), ("A", "B")]),
        ('prompt\tcompletion\n"Stop\tGo\nA\tB 5"\n', PAIR, [('"Stop', "Go"), ("A", 'B 5"')]),
    ],
)
def test_headers_and_quotes(tmp_path, content, names, rows):
    assert read(save(tmp_path / "rows.csv", content)) == [dict(zip(names, row, strict=True)) for row in rows]


def test_load_options_settle_what_the_content_leaves_open(tmp_path):
    path = save(tmp_path / "words.csv", "cat:kočka\ndog:pes\n".encode("cp1250"))
    load = {"sep": ":", "encoding": "cp1250", "column_names": ["en", "cs"]}
    assert read(path, load=load) == [{"en": "cat", "cs": "kočka"}, {"en": "dog", "cs": "pes"}]
    path = save(tmp_path / "rows.json", json.dumps({"a": numbered(9), "b": ROWS}))
    assert read(path, load={"field": "b"}) == ROWS
    for load in ({"sep": "::"}, {"encoding": "klingon"}, {"header": "yes"}, {"field": "c"}):
        with pytest.raises(InputError, match=r'load\.\w+ is|no array "c"'):
            read(path, load=load)


def test_templates_tell_whether_short_words_are_a_header(tmp_path):
    path = save(tmp_path / "words.csv", "cat,Katze\ndog,Hund\n")
    assert len(read(path, prompt="{column1}", completion="{column2}")) == 2
    assert read(path, prompt="{cat}", completion="{Katze}") == [{"cat": "dog", "Katze": "Hund"}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('"Why?","Say "so" now"\n', r"rows\.csv:5: a quote in this row"),
        ('"Stop" she said,Go\n', r"rows\.csv:5: a quote in this row"),
        ('"open,x\nWhy?,"Because."\n', r"rows\.csv:5: a quote in this row"),
        ('"open,x\nWhy?,Because.\nHow?,So.\n', "a quote on line 5 is never closed"),
    ],
)
def test_a_row_that_leaves_the_fields_unclear_is_named_by_its_line(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path / "rows.csv", CSV + rows))


def table_of(rows, suffix):
    if suffix == "jsonl":
        return jsonl(rows).decode()
    return pd.DataFrame(rows).to_csv(index=False, sep="," if suffix == "csv" else "\t")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv"])
def test_a_windows_file_whose_first_accent_comes_late(tmp_path, suffix):
    rows = [*numbered(12_000), {"prompt": "Café?", "completion": "It’s shut."}]
    reader = reader_of(save(tmp_path / f"rows.{suffix}", table_of(rows, suffix).encode("cp1252")))
    assert rows_in(reader) == rows and reader.format.endswith(", Windows-1252")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
@pytest.mark.parametrize("sample", [1000, 1 << 20], ids=["after the sample", "in it"])
def test_a_file_in_two_encodings_is_refused(tmp_path, monkeypatch, suffix, sample):
    monkeypatch.setattr(text, "ENCODING_SAMPLE_BYTES", sample)
    rows = [*ROWS, *numbered(200), {"prompt": "Café?", "completion": "It’s shut."}]
    content = table_of(rows, suffix).encode().replace("’".encode(), b"\x92")
    with pytest.raises(InputError, match=rf"rows\.{suffix} is (in two|not all UTF-8).*load\.encoding"):
        read(save(tmp_path / f"rows.{suffix}", content))


@pytest.mark.parametrize(
    ("late", "rows"),
    [
        ('C\t"Two\nlines"\n"Say ""hi"""\tD\n', [("C", "Two\nlines"), ('Say "hi"', "D")]),
        ('"Stop\tGo\n"Hi" there\tB 5"\n', [('"Stop', "Go"), ('"Hi" there', 'B 5"')]),
    ],
)
def test_quotes_that_first_come_late_in_a_tsv(tmp_path, late, rows):
    content = "prompt\tcompletion\n" + "Why?\tBecause.\n" * 30_000 + late
    assert [tuple(row.values()) for row in read(save(tmp_path / "rows.tsv", content))[-2:]] == rows


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1251", "Паром отходит от причала каждое утро, и пассажиры ждут его у старого маяка."),
        ("koi8-r", "Паром отходит от причала каждое утро, и пассажиры ждут его у старого маяка."),
        ("cp1253", "Το πλοίο φεύγει από το λιμάνι κάθε πρωί και οι επιβάτες περιμένουν."),
        ("cp932", "フェリーは毎朝港を出発し、乗客は古い灯台のそばで待っています。"),
        ("gb18030", "渡轮每天早上从码头出发，乘客们在旧灯塔旁等候。"),
        ("cp949", "페리는 매일 아침 부두를 떠나고 승객들은 오래된 등대 옆에서 기다립니다."),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_another_script_in_a_legacy_encoding_is_guessed_aloud(tmp_path, caplog, encoding, line):
    book = f"{line}\n" * 5
    assert read(save(tmp_path / "book.txt", book.encode(encoding))) == [{"text": book}]
    assert f"read as {encoding}" in caplog.text


@pytest.mark.parametrize("before", [0, 2000])
@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Přívoz odjíždí každé ráno a cestující čekají u starého majáku."),
        ("cp1250", "Prom odpływa każdego ranka, a pasażerowie czekają przy starej latarni."),
        ("cp1254", "Vapur her sabah iskeleden kalkıyor, yolcular eski fenerin önünde bekleşiyor."),
    ],
    ids=["Czech", "Polish", "Turkish"],
)
def test_a_csv_as_excel_saves_it_in_europe(tmp_path, encoding, line, before):
    rows = [*numbered(before), *[{"prompt": "Ferry?", "completion": line}] * 3]
    content = pd.DataFrame(rows).to_csv(index=False, sep=";", lineterminator="\r\n")
    assert read(save(tmp_path / "rows.csv", content.encode(encoding))) == rows


@pytest.mark.parametrize(
    "line",
    ["A naïve guess", "£5", "Dove sei già stato?", "¿Dónde está?", "på søndag", "£5 – “so”", "20°C ±3"],
)
def test_a_short_western_file_is_taken_for_no_other_script(tmp_path, line):
    content = f"prompt,completion\n{line},yes\n".encode("cp1252")
    assert read(save(tmp_path / "rows.csv", content)) == [{"prompt": line, "completion": "yes"}]


@pytest.mark.parametrize(
    ("document", "field"),
    [
        ('[{"a": 1.10, "b": [2e-07, 3]}, "Hi"]', None),
        ('{"test": [{"a": 0}, {"a": 0}, {"a": 0}], "train": [{"a": 1.10, "b": [2e-07, 3]}, "Hi"]}', "train"),
        ('{"tags": ["x"], "result": {"items": [{"a": 1.10, "b": [2e-07, 3]}, "Hi"]}}', "result.items"),
        ('{"a": 1.10,\n "b": [2e-07, 3]}\n{\n"text": "Hi"}', None),
    ],
)
@pytest.mark.parametrize("whole_bytes", [10, 1000], ids=["streamed", "whole"])
def test_a_json_document_gives_the_same_rows_whatever_its_size(
    tmp_path, monkeypatch, document, field, whole_bytes
):
    monkeypatch.setattr(json_files, "_WHOLE_BYTES", whole_bytes)
    rows = read(save(tmp_path / "rows.json", document), load={"field": field})
    assert repr(rows) == "[{'a': 1.10, 'b': [2e-07, 3]}, {'text': 'Hi'}]"


def test_the_array_in_a_large_json_object_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_WHOLE_BYTES", 10)
    with pytest.raises(InputError, match=r"a\.json: .*load: \{field: "):
        read(save(tmp_path / "a.json", json.dumps({"texts": ["Hi"], "labels": ["greeting"]})))


@pytest.mark.parametrize(("field", "end", "cause"), [("rows", None, "load.field"), ("data", -9, "cut short")])
def test_a_large_json_document_without_its_array_or_its_end_is_refused(
    tmp_path, monkeypatch, field, end, cause
):
    monkeypatch.setattr(json_files, "_WHOLE_BYTES", 10)
    with pytest.raises(InputError, match=cause):
        read(save(tmp_path / "a.json", json.dumps({"data": ROWS})[:end]), load={"field": field})


def test_a_fault_in_a_json_document_is_named_by_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a\.json:3: it is not valid JSON"):
        read(save(tmp_path / "a.json", '[\n{"a": 1},\n{"a": oops},\n{"a": 2}]'))


def test_json_numbers_keep_their_spelling_and_still_compute(tmp_path):
    path = save(
        tmp_path / "rows.json", '[{"a": 1.10, "b": 1e5, "c": 123456789012345678901234567890, "d": NaN}]'
    )
    (row,) = pickle.loads(pickle.dumps(read(path)))
    assert "{a} {b} {c} {d}".format(**row) == "1.10 1e5 123456789012345678901234567890 None"
    assert row["a"] * 10 == 11


def test_datasets_would_retype_text_and_miss_semicolons(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def by_datasets(builder, path):
        return next(iter(datasets.load_dataset(builder, data_files=str(path), streaming=True, split="train")))

    for builder, name, content, typed in [
        ("csv", "codes.csv", "text,label\n007,NA\n", {"text": "007", "label": "NA"}),
        ("csv", "german.csv", "text;label\nJa;gut\n", {"text": "Ja", "label": "gut"}),
        ("json", "dates.jsonl", '{"text": "2031-04-05T06:00"}\n', {"text": "2031-04-05T06:00"}),
    ]:
        assert by_datasets(builder, path := save(tmp_path / name, content)) != typed
        assert read(path) == [typed]


def test_spreadsheet_cells_read_as_typed_from_the_sheet_that_holds_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes for the team"])
    sheet = book.create_sheet("Rows")
    typed = [12, 0.1 + 0.2, "007", True, datetime.date(2031, 4, 5), datetime.datetime(2031, 4, 5, 6, 30)]
    typed += [1234567890123456, 0.00001]
    for cells in [
        [],
        [None, "Answers"],
        [None, "prompt", "completion"],
        *([None, "Q?", cell] for cell in typed),
    ]:
        sheet.append(cells)
    book.save(tmp_path / "rows.xlsx")
    reader = reader_of(tmp_path / "rows.xlsx")
    assert [row["completion"] for row in rows_in(reader)] == [
        "12",
        "0.3",
        "007",
        "TRUE",
        "2031-04-05",
        "2031-04-05 06:30:00",
        "1234567890123456",
        "0.00001",
    ]
    assert places(reader)[0].endswith("rows.xlsx:4")
    with pytest.raises(InputError, match='Did you mean "Rows"'):
        read(tmp_path / "rows.xlsx", load={"sheet": "Row"})


def test_a_stray_cell_far_out_is_refused_before_it_takes_memory(tmp_path):
    book = openpyxl.Workbook()
    for cells in [PAIR, *(list(row.values()) for row in ROWS)]:
        book.active.append(cells)
    book.active["XFD1048576"].number_format = "0.00"
    book.save(tmp_path / "rows.xlsx")
    assert read(tmp_path / "rows.xlsx") == ROWS
    book.active["XFD1048576"] = "stray"
    book.save(tmp_path / "rows.xlsx")
    with pytest.raises(InputError, match=r"rows\.xlsx .* column XFD and row 1,048,576"):
        read(tmp_path / "rows.xlsx")


def test_a_shared_string_counts_toward_the_limit_in_each_cell_that_uses_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["x" * 30_000])
    book.save(small := io.BytesIO())
    cells = "".join(f'<row r="{row}"><c r="A{row}" t="s"><v>0</v></c></row>' for row in range(1, 150_001))
    with zipfile.ZipFile(small) as stored, zipfile.ZipFile(tmp_path / "rows.xlsx", "w") as large:
        for name in {*stored.namelist()} - {"xl/sharedStrings.xml", "xl/worksheets/sheet1.xml"}:
            large.writestr(name, stored.read(name))
        large.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 30_000}</t></si></sst>")
        large.writestr("xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
    with pytest.raises(InputError, match=r"rows\.xlsx unpacks to over the limit of 1 GB"):
        read(tmp_path / "rows.xlsx")


def test_an_old_excel_file():
    assert read(Path(__file__).with_name("rows.xls")) == ROWS  # Written from ROWS with xlwt.


def test_an_open_document_spreadsheet(tmp_path):
    kind, space = "application/vnd.oasis.opendocument.spreadsheet", "urn:oasis:names:tc:opendocument:xmlns"
    spaces = " ".join(f'xmlns:{name}="{space}:{name}:1.0"' for name in ("office", "table", "text"))
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, cells))}</table:table-row>"
        for cells in [PAIR, *(row.values() for row in ROWS)]
    )
    with zipfile.ZipFile(tmp_path / "rows.ods", "w") as archive:
        archive.writestr("mimetype", kind)
        archive.writestr(
            "META-INF/manifest.xml", f'<manifest:manifest xmlns:manifest="{space}:manifest:1.0"/>'
        )
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="A">'
            f"{rows}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert read(tmp_path / "rows.ods") == ROWS


def test_a_table_in_markdown_is_running_text(tmp_path):
    text = "| prompt | completion |\n|---|---|\n| Why? | So. |\n"
    assert read(save(tmp_path / "notes.md", text)) == [{"text": text}]


def test_numbered_messages_are_joined_by_their_numbers(tmp_path):
    content = "chat_id,Turn,role,content\n1,10,assistant,So.\n2,x,user,B\n1,9,user,Why?\n2,a,assistant,A\n"
    chats = [
        [message["content"] for message in row["messages"]] for row in read(save(tmp_path / "a.csv", content))
    ]
    assert chats == [["Why?", "So."], ["B", "A"]]


@pytest.mark.parametrize("count", [100, 40_000])
def test_parquet_types_are_the_same_whatever_the_size(tmp_path, count):
    columns = {
        "took": pa.array([datetime.timedelta(seconds=90)] * count, pa.duration("us")),
        "when": pa.array([10**9] * count, pa.timestamp("s", "Asia/Tokyo")),
        "kind": pa.array(["a"] * count).dictionary_encode(),
        "nothing": pa.nulls(count),
        "turns": pa.array([[{"role": "user", "marks": [1]}]] * count),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert {name: str(cell) for name, cell in read(tmp_path / "a.parquet")[-1].items()} == {
        "took": "0:01:30",
        "when": "2001-09-09 10:46:40+09:00",
        "kind": "a",
        "nothing": "None",
        "turns": "[{'role': 'user', 'marks': [1]}]",
    }


def test_parquet_with_a_type_that_datasets_lacks(tmp_path):
    tags = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"text": ["007"], "tags": tags}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"text": "007", "tags": [["a", 1]]}]


@pytest.mark.parametrize("line", ["Prose.\n", "a,b\n", "One, two, three.\n", 'She said "so".\n', "\n"])
def test_a_long_quoted_field_is_never_taken_for_rows(tmp_path, line):
    rows = [*ROWS, {"prompt": "Long?", "completion": "x" + line * (400_000 // len(line))}, *ROWS]
    assert read(save(tmp_path / "rows.csv", table_of(rows, "csv"))) == rows


def test_parquet_floats_print_as_written(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1.1, float("nan")], pa.float32())}), tmp_path / "rows.parquet")
    assert [str(row["a"]) for row in read(tmp_path / "rows.parquet")] == ["1.1", "None"]


@pytest.mark.parametrize(
    "text",
    [
        "[Illustration]\n\nIt was late, and dark.\n",
        "Dear Ann,\nhow are you, these days?\nYours, Bo\n",
        "\tIt was late.\n\tIt was dark.\n\tIt rained.\n",
        '# Notes\n\nA row looks like this:\n\n{"a": 1}\n\nThat is all.\n',
        "PAR1 is a gene.\n",
        "Question, answer and silence followed.\nNobody came, so we left.\n",
        "Red, green\nOne, two\nCats, dogs\nUp, down\n",
    ],
)
def test_prose_is_not_taken_for_rows(tmp_path, text):
    assert read(save(tmp_path / "book.txt", text)) == [{"text": text}]


def test_passages_end_with_their_paragraphs_and_only_the_last_ends_the_text(tmp_path):
    paragraph = "A line of the book.\n" * 20 + "\n"
    *passages, last = (row["text"] for row in read(save(tmp_path / "book.txt", paragraph * 200)))
    assert len(passages) == 4 and not isinstance(last, Passage)
    assert all(isinstance(text, Passage) and text.endswith("book.\n\n") for text in passages)


def test_a_single_chat_is_a_row_and_no_wrapper(tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "tide", "about": "x" * 99}]}
    assert read(save(tmp_path / "chat.json", json.dumps(row, indent=1))) == [row]
    assert read(save(tmp_path / "chats.json", json.dumps({"conversations": [row, row]}))) == [row, row]


def test_a_first_row_longer_than_the_sample_is_still_a_row(tmp_path):
    rows = [{"pages": [{"text": "word " * 100_000}]}, {"pages": []}]
    assert read(save(tmp_path / "rows.jsonl", jsonl(rows))) == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.jsonl",
            '{"cut\n' + LINES + "\n12\n",
            {"a.jsonl:1": "not valid JSON", "a.jsonl:6": "not an object"},
        ),
        ("a.jsonl", LINES * 3000 + '{"a": "\\ud83d"}\n', {"a.jsonl:9001": "surrogate"}),
        ("a.jsonl", LINES + "the end", {"a.jsonl:4": "not valid JSON"}),
        ("a.json", '[{"a": 1}, 7, {"a": 2}]', {"a.json, row 2": "not an object"}),
        (
            "a.csv",
            CSV + '"Two\nlines",fine\none, two,three\nalone\n',
            {"a.csv:7": "3 fields", "a.csv:8": "1 field,"},
        ),
        (
            "a.csv",
            CSV + "a," * 999 + "h\n\n\r\nalone\n",
            {"a.csv:5": "1000 fields", "a.csv:8": "1 field,"},
        ),
        ("a.csv", ("Title\n" + CSV + BODY * 3000 + "alone\n").encode("utf-16"), {"a.csv:9006": "1 field,"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, name, content, expected):
    found = bad_rows(save(tmp_path / name, content))
    assert found.keys() == expected.keys()
    assert all(expected[place] in reason for place, reason in found.items())
