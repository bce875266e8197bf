import base64
import gzip
import io
import json
import os
import subprocess
import sys
import traceback
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers import ROWS, jsonl, numbered, places, read, reader_of, rows_by_shard, rows_in
from servers import Hub, WebServer, running
from streams import corpus_of

from tunestream.config.source import parse_sources
from tunestream.data.content import checked, start_hashing
from tunestream.data.reading import fingerprints, remote, retries
from tunestream.data.shards import reader as modes
from tunestream.errors import InputError, TunestreamError
from tunestream.migrations.corpus import Format1Corpus
from tunestream.text.tokenising import Encoder

MANY = numbered(8000)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Files count as too large to hold, and the pauses between tries are noted instead of waited."""
    monkeypatch.setattr(remote, "_HELD_BYTES", 300_000)
    monkeypatch.setattr(remote, "_HEAD_BYTES", 300_000)
    noted = []
    monkeypatch.setattr(retries, "sleep", noted.append)
    return noted


@pytest.fixture(params=[True, False], ids=["ranges", "no ranges"])
def server(request):
    with running(WebServer({"rows.jsonl": jsonl(MANY)}, ranges=request.param)) as server:
        yield server


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), stored := io.BytesIO(), **options)
    return stored.getvalue()


def test_a_large_file_is_read_by_ranges_where_the_server_has_them(server, monkeypatch):
    monkeypatch.setattr(modes, "RANGES_DOWNLOAD_BYTES", 10_000)
    server.files["rows.jsonl"] = jsonl(MANY[:5000])
    reader = reader_of(f"{server.url}/rows.jsonl")
    assert reader.mode == ("ranges" if server.ranges else "prepared")
    assert rows_by_shard(reader) == MANY[:5000]


def test_formats_with_an_index_at_the_end_and_compressed_ones_come_from_any_server(server):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        packed.writestr("rows.jsonl", jsonl(MANY))
    server.files.update(
        a=parquet(MANY, compression="none", row_group_size=5000),
        b=archive.getvalue(),
        c=gzip.compress(jsonl(MANY)),
    )
    assert [read(f"{server.url}/{name}") == MANY for name in "abc"] == [True] * 3


def test_a_shard_of_a_large_remote_file_costs_a_small_download():
    with running(WebServer({"rows.jsonl": jsonl(MANY) * 60})) as server:
        reader = reader_of(f"{server.url}/rows.jsonl")
        assert len(reader.rows(reader.windows.shard(0, 7).records())) > 900
        assert server.bytes_sent < len(server.files["rows.jsonl"]) / 20


def test_large_remote_parquet_is_streamed(monkeypatch):
    monkeypatch.setattr(modes, "PREPARED_DOWNLOAD_BYTES", 20_000)
    with running(WebServer({"rows": parquet(MANY, row_group_size=1000)})) as server:
        reader = reader_of(f"{server.url}/rows")
        assert reader.mode == "streamed" and rows_in(reader) == rows_by_shard(reader) == MANY


@pytest.mark.parametrize("fault", ["drop", 429, 500, 503])
def test_a_passing_fault_at_any_request_loses_and_repeats_no_row(server, fault):
    assert read(f"{server.url}/rows.jsonl") == MANY
    for after in range(sum(command == "GET" for command, _ in server.requests)):
        server.files[f"{after}.jsonl"] = jsonl(rows := numbered(8000, after + 1))
        server.faults = [None] * after + [fault, fault]
        assert read(f"{server.url}/{after}.jsonl") == rows
        assert not server.faults


def test_pauses_grow_and_a_server_that_stays_down_is_named_with_its_status(server, pauses):
    server.status = 503
    with pytest.raises(TunestreamError, match=r"rows\.jsonl: still failing.*503 Service Unavailable"):
        read(f"{server.url}/rows.jsonl")
    assert pauses == sorted(set(pauses)) and sum(pauses) > 60


@pytest.mark.parametrize("headers", [{"Retry-After": 200}, {"RateLimit": '"resolvers";r=0;t=200'}])
def test_the_wait_that_a_server_states_is_kept(server, pauses, headers):
    server.faults, server.fault_headers = [429], headers
    assert read(f"{server.url}/rows.jsonl") == MANY and pauses == [200]


def test_datasets_reports_a_busy_server_as_a_missing_file(server):
    from datasets.utils.file_utils import xopen

    server.status = 503
    with pytest.raises(FileNotFoundError):
        xopen(f"{server.url}/rows.jsonl", "rb")


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_fails_at_once_without_the_credentials(server, status, pauses):
    server.status = status
    url = server.url.replace("://", "://ann:" + "hunter2@") + "/rows.jsonl?signature=" + "s3cret"
    with pytest.raises(InputError, match=rf"rows\.jsonl: the server answered {status}") as raised:
        read(url)
    told = "".join(traceback.format_exception(raised.value))
    assert not pauses and "hunter2" not in told and "s3cret" not in told


def test_credentials_reach_the_server_and_no_warning_or_place(server, caplog):
    server.authorization = "Basic " + base64.b64encode(b"ann:hunter2").decode()
    server.faults = [503, 503, "drop"]
    reader = reader_of(server.url.replace("://", "://ann:hunter2@") + "/rows.jsonl?signature=s3cret%2Fx")
    assert places(reader)[2] == f"{server.url}/rows.jsonl:3"
    assert {path for _, path in server.requests} == {"/rows.jsonl?signature=s3cret%2Fx"}
    assert "503" in caplog.text and "hunter2" not in caplog.text and "s3cret" not in caplog.text


def test_an_edited_object_is_read_again(server):
    url = f"{server.url}/rows.jsonl"
    before = reader_of(url)
    assert rows_in(before) == MANY and before.digest()
    server.files["rows.jsonl"] = server.files["rows.jsonl"].replace(b"Answer 7000", b"answer 7000")
    assert read(url)[7000]["completion"] == "answer 7000." and reader_of(url).digest() != before.digest()


def test_an_edit_of_the_same_size_is_noticed_where_the_server_marks_no_version(server, monkeypatch):
    monkeypatch.setattr(fingerprints, "_WHOLE_DOWNLOAD_BYTES", 1000)
    url, server.has_etags = f"{server.url}/rows.jsonl", False
    before = reader_of(url)
    assert rows_in(before) == MANY
    stored = start_hashing(before)()
    assert checked("rows", reader_of(url), stored, None) == stored
    server.files["rows.jsonl"] = server.files["rows.jsonl"].replace(b"Answer 7000", b"answer 7000")
    assert read(url)[7000]["completion"] == "answer 7000."
    with pytest.raises(InputError, match="The data of rows has changed"):
        checked("rows", reader_of(url), stored, None)


def test_a_study_of_format_1_goes_on_with_a_file_that_it_only_sampled(server, monkeypatch, tokenizer):
    monkeypatch.setattr(fingerprints, "_WHOLE_DOWNLOAD_BYTES", 1000)
    server.has_etags, server.files["rows.jsonl"] = False, jsonl(MANY[:300])
    sources = parse_sources(url := f"{server.url}/rows.jsonl")
    with corpus_of(url, tokenizer) as corpus:
        stored = {"digest": fingerprints.of_files(reader_of(url).origin.files), "stamp": []}
        plan = corpus.plan() | {"content": {"data/rows": stored}}
    with Format1Corpus(sources, encoder=Encoder(tokenizer), seed=0, plan=plan) as corpus:
        corpus.check_unchanged()
        assert corpus.plan()["content"]["data/rows"]["digest"] == reader_of(url).digest()


def test_a_server_without_ranges_is_asked_for_the_file_once():
    with running(WebServer({"rows.jsonl": jsonl(MANY)}, ranges=False)) as server:
        reader = reader_of(f"{server.url}/rows.jsonl")
        assert rows_in(reader) == MANY and reader.digest() and reader.fingerprint()
        assert [command for command, _ in server.requests].count("GET") == 2  # The first tries a range.


def test_s3_objects_globs_and_folders(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        endpoint = "http://127.0.0.1:%d" % moto.get_host_and_port()[1]  # noqa: UP031
        settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
        for name, value in {**settings, "ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3 = boto3.client("s3", endpoint_url=endpoint)
        s3.create_bucket(Bucket="bucket")
        for key, body in {"a.jsonl": jsonl(MANY), "b.parquet": parquet(ROWS), "README.md": b"Rows"}.items():
            s3.put_object(Bucket="bucket", Key=f"set/{key}", Body=body)
        load = {"storage_options": {"endpoint_url": endpoint}}

        assert read("s3://bucket/set", load=load) == MANY + ROWS
        assert read("s3://bucket/set/*.parquet", load=load) == ROWS
        s3.put_object(Bucket="bucket", Key="set/b.parquet", Body=parquet(ROWS[:1]))
        assert read("s3://bucket/set/b.parquet", load=load) == ROWS[:1]
        with pytest.raises(InputError, match=r"s3://bucket/none\.jsonl: the server answered 404"):
            read("s3://bucket/none.jsonl", load=load)
    finally:
        moto.stop()


def test_other_fsspec_urls(tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe("/set/rows.jsonl", jsonl(ROWS))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as packed:
        packed.writestr("a.jsonl", jsonl(ROWS))
        packed.writestr("b.jsonl", jsonl(MANY))
    assert read("memory://set/*.jsonl") == read(f"zip://a.jsonl::{tmp_path}/all.zip") == ROWS
    with pytest.raises(InputError, match="Protocol not known"):
        read("nonsense://set/rows.jsonl")


# The Hub client reads its address when it is imported, so it gets a process of its own.
_READ_FROM_HUB = """
import json, sys
import datasets
from readers import read
from tunestream.errors import InputError
datasets.config.USE_PARQUET_EXPORT = False  # That service has a host of its own.
for line in sys.stdin:
    try:
        print(json.dumps(read(**json.loads(line))), flush=True)
    except InputError as error:
        print(json.dumps(str(error)), flush=True)
"""
_CARD = b"""---
configs:
- {config_name: main, data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]}
- {config_name: other, data_files: [{split: train, path: other/*}]}
---
"""


def test_hub_datasets_by_id_with_load_options(tmp_path):
    plain = {"train.jsonl": jsonl(ROWS), "test.jsonl": jsonl(MANY[:2])}
    split = {"main/train-0.parquet": MANY[:5], "main/train-1.parquet": MANY[5:9], "main/test-0.parquet": ROWS}
    configured = {name: parquet(rows) for name, rows in {**split, "other/a.parquet": ROWS[:1]}.items()}
    with running(Hub({"ann/plain": plain, "ann/sets": {"README.md": _CARD, **configured}})) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        with subprocess.Popen(
            [sys.executable, "-c", _READ_FROM_HUB],
            env={**others, **settings, "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as client:

            def ask(path, **load):
                print(json.dumps({"path": path, "load": load}), file=client.stdin, flush=True)
                return json.loads(client.stdout.readline())

            assert ask("ann/plain") == ROWS
            assert ask("ann/sets", name="main", split="train") == MANY[:9]
            assert ask("ann/sets", name="main", split="train+test") == MANY[:9] + ROWS
            assert ask("ann/sets", name="other", columns=["prompt"]) == [{"prompt": ROWS[0]["prompt"]}]
            assert "['main', 'other']" in ask("ann/sets")
            assert 'no split "tset". Did you mean "test"?' in ask("ann/plain", split="tset")
            assert "ann/none is no file or folder here, and the Hub doesn't give it" in ask("ann/none")
            plain["train.jsonl"], hub.faults = jsonl(ROWS[::-1]), [503]
            assert ask("ann/plain") == ROWS[::-1]
            assert not hub.faults
