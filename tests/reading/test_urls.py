"""Nothing that is shown or stored holds a URL's user, password or query."""

import traceback
from urllib.parse import quote

import pytest
from readers import read
from servers import WebServer, running

from tunestream import InputError, stream
from tunestream.cli import main
from tunestream.urls import redact

SIGNED = "https://ann:p w'd@host/my rows.csv?sig='a b'"


@pytest.mark.parametrize(
    ("text", "public"),
    [
        (SIGNED, "https://host/my rows.csv"),
        ("https://host/a.csv?token", "https://host/a.csv"),
        ("HTTPS://host?token#more\nlines", "HTTPS://host"),
        ("https://host/it's.csv?to=ann@host/x::y", "https://host/it's.csv"),
        ("https://ann:p@w#[d@host:81/a%20b.csv", "https://host:81/a%20b.csv"),
        ("https://ann:p/w?d@host/a.csv?to=me@host", "https://host/a.csv"),
        ("http://ann@[::1]:81/a@b.csv?to=me@host", "http://[::1]:81/a@b.csv"),
        ("https://proxy/https://ann:pw@host/a.csv?x", "https://proxy/https://host/a.csv"),
        ("s3://key:sec/ret@bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
        ("s3://bucket/a.jsonl?token", "s3://bucket/a.jsonl"),
        ("postgresql://ann:pw@host/db?password=a b", "postgresql://host/db"),
        (f"zip://part-?.csv::{SIGNED}", "zip://part-?.csv::https://host/my rows.csv"),
        (f"simplecache::{SIGNED}", "simplecache::https://host/my rows.csv"),
        (f"404, url='{SIGNED}'\nIs it there?", "404, url='https://host/my rows.csv\nIs it there?"),
        (f"No file {quote(SIGNED)}", "No file https://host/my rows.csv"),
        (f"No file {quote(SIGNED, safe='')}", "No file https://host/my rows.csv"),
        ("Max retries exceeded with url: /a.csv?token (Caused by", "Max retries exceeded with url: /a.csv"),
    ],
)
def test_credentials_are_left_out(text, public):
    assert redact(text) == public == redact(public)


@pytest.mark.parametrize(
    "text",
    [
        "what?.csv",
        "a@b/c?d=e",
        "hf://datasets/a/b@main/c?.csv",
        "zip://[ab].csv::s3://x/y.zip",
        "sqlite:///a.db",
    ],
)
def test_other_text_is_kept(text):
    assert redact(text) == text


@pytest.mark.parametrize("load", [{}, {"chunksize": 1000}], ids=["ours", "by datasets"])
@pytest.mark.parametrize("name", ["missing rows.jsonl", "bad rows.jsonl", "bad.csv"])
def test_no_error_holds_them(name, load, tokenizer, capfd, caplog):
    files = {"bad rows.jsonl": b'{"a": 1\n' * 3, "bad.csv": b'a,b\n"1,2\n3,4,5'}
    with running(WebServer(files)) as server, pytest.raises(InputError, match=name) as refusal:
        path = f"{server.url.replace('//', '//hush:hush hush@')}/{name}?hush'hush hush"
        list(stream({"path": path, "load": load}, tokenizer=tokenizer, epochs=1))
    assert "hush" not in "".join(
        [*traceback.format_exception(refusal.value), *capfd.readouterr(), caplog.text]
    )


@pytest.mark.parametrize(
    "command",
    ["status {}", "status . {}", "{}", "cache {}", "init --from {}", "run --model m --data a --budget {}"],
)
def test_a_url_in_the_wrong_place_is_shown_without_them(command, capsys):
    assert main(command.format("https://ann:hush@host/a.jsonl?key=hush").split()) == 2
    told = "".join(capsys.readouterr())
    assert "https://host/a.jsonl" in told and "hush" not in told


@pytest.mark.parametrize("setting", ["data.load={token: hush", "data={path: {load: {token: hush}}}"])
def test_a_malformed_setting_is_not_quoted_with_its_token(setting, capsys):
    assert main(["inspect", "--model", "m", setting]) == 2
    told = capsys.readouterr().err
    assert "error: data" in told and "hush" not in told


def test_an_error_keeps_the_words_around_a_url():
    message = (
        'https://host/a.csv has no "x". Did you mean "y"? See C:/a@b/c?d=e, clean:/a or s3://b/part-?.csv'
    )
    assert str(InputError(message)) == message


def test_data_files_that_a_server_lacks_are_refused():
    with running(WebServer({})) as server, pytest.raises(InputError, match="matches no files"):
        read("json", load={"data_files": f"{server.url}/a.jsonl?key=hush"})
