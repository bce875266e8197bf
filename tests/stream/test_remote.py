import json

import pytest
from servers import WebServer, running
from streams import all_tags, numbered_rows, plain, tags, take

from tunestream import stream


def content(count, padding=0):
    return "".join(json.dumps(row) + "\n" for row in numbered_rows(count, padding=padding)).encode()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_remote_object_is_cached_until_it_changes(ranges, tokenizer, tokenised_rows, cache_folder):
    with running(WebServer({"a.jsonl": content(500)}, ranges)) as server:
        data = stream(server.url.replace("//", "//ann:secret@") + "/a.jsonl", tokenizer=tokenizer, epochs=1)
        assert plain(data) == plain(data) and sum(tokenised_rows) == 500
        server.files["a.jsonl"] = content(500).replace(b"[a250]", b"[z250]")
        assert set(tags(data, tokenizer)) ^ set(all_tags(500)) == {"a250", "z250"}
    assert not any(b"secret" in file.read_bytes() for file in cache_folder.glob("*/*"))
    assert "secret" not in json.dumps(data.state_dict())


def test_a_short_read_of_a_large_remote_file_downloads_little_and_outlasts_faults(tokenizer):
    with running(WebServer({"a.jsonl": content(100_000, padding=50)})) as server:
        data = stream(f"{server.url}/a.jsonl", tokenizer=tokenizer)
        unbroken = plain(take(data, 100))
        assert server.bytes_sent < len(server.files["a.jsonl"]) / 8
        server.faults = [None] * 12 + ["drop", None, 503, None, 429]
        assert plain(take(data, 100)) == unbroken and not server.faults
