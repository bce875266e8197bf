"""docs/serving.md, with tiny models and the real llama-server and Ollama. `make servers` installs those."""

import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import requests
import torch
from encoders import save_encoder
from tiny import CHATML, colour_rows, tiny_config, tiny_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

import tunestream
from tunestream.cli import main
from tunestream.export.llama_server import llama_server
from tunestream.export.modelfile import modelfile
from tunestream.text.examples import Tokens

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
PATH = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "servers", "bin"))])
SYSTEM = 'Be brief. """ {{ .Prompt }} %s \\ é\u00a0\n\tPARAMETER stop "."'
ASKED = "Question 7-7: what colour is the grass?"
needs_servers = pytest.mark.skipif(not shutil.which("ollama", path=PATH), reason="Run `make servers`.")


def section(title, language="sh"):
    text = PAGE.split(f"## {title}\n")[1].split("\n## ")[0]
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.S))


def follow(line, *more):
    """What a line of tunestream prints."""
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        status = main([*shlex.split(line)[1:], *more])
    assert status == 0, printed.getvalue()
    return printed.getvalue()


def save_llama(folder):
    """With SentencePiece, since the converter takes only the BPE vocabularies that it knows by their hash."""
    import sentencepiece

    folder.mkdir()
    texts = (f"user system assistant Customer: {r['prompt']} {r['completion']}" for r in colour_rows(100))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_prefix=folder / "tokenizer", model_type="bpe", vocab_size=380,
        byte_fallback=True, add_dummy_prefix=False, normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_prefix_space=False, add_bos_token=True)
    tokenizer.add_tokens(["<|im_start|>", "<|over|>"], special_tokens=True)
    # It ends turns with a token that llama.cpp doesn't know by its name, and that can't become the EOS.
    tokenizer.chat_template = "{{ bos_token }}{# eos_token #}" + CHATML.replace("<|im_end|>", "<|over|>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = tiny_config(hidden_size=64, bos_token_id=1, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret client")
    rows = [{"question": row["prompt"], "answer": row["completion"]} for row in colour_rows(100)]
    write_jsonl(folder / "support.jsonl", rows)
    write_jsonl(folder / "new.jsonl", [{"question": ASKED}])
    lines = section("Answer a file").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./base")
    run, predict = lines.splitlines()
    with chdir(folder):
        save_llama(folder / "base")
        follow(
            run.replace('"Be brief."', shlex.quote(SYSTEM)),
            "train.learning_rate=0.01",
            "train.length=6 epochs",
            "train.batch_size=8",
            "--metric=chrf",
        )
        follow(predict)
    [row] = map(json.loads, (folder / "answers.jsonl").read_text().splitlines())
    return SimpleNamespace(folder=folder, best=folder / "runs/support/best", answer=row["prediction"])


@pytest.fixture(scope="module")
def gguf(followed):
    """The servers listen on ports of their own. Without cloud, Ollama asks no other host for anything."""
    with pytest.MonkeyPatch.context() as patch, chdir(followed.folder):
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            llama, ollama = (f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two))
        environment = {"PATH": PATH, "HOME": str(followed.folder), "no_proxy": "*", "LLAMA_OFFLINE": "1"}
        environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": ollama, "OLLAMA_MODELS": str(Path.cwd() / "m")}
        for name, value in (environment | {"LLAMA_ARG_PORT": llama[10:], "LLAMA_ARG_THREADS": "1"}).items():
            patch.setenv(name, value)
        export, *lines = section("llama.cpp and Ollama").replace("localhost:8080", llama).splitlines()
        found = SimpleNamespace(printed=follow(export), llama=llama, ollama=ollama, outputs=[])
        with ExitStack() as servers:
            for line in lines:
                words = shlex.split(line.replace("Which ferry leaves first?", ASKED))
                if "serve" in line:
                    servers.enter_context(serving(words, f"{llama}/health" if "-server" in line else ollama))
                else:
                    found.outputs.append(output_of(*words))
            yield found


def output_of(*words):
    """It raises on failure, so `ollama run` never meets a missing model, which it would try to pull."""
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60).stdout


@contextmanager
def serving(words, address):
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with suppress(requests.ConnectionError):
                    if requests.get(f"http://{address}").ok:
                        break
                time.sleep(0.05)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def table(printed):
    rows = [re.split(r"\s{2,}", line) for line in printed[printed.rindex("held-out") :].splitlines()[1:-1]]
    return {title: [float(cell) for cell in cells] for title, *cells in rows}


def chat(*turns):
    roles = ["system"] * (1 - len(turns) % 2) + ["user", "assistant"] * len(turns)
    return [{"role": role, "content": content} for role, content in zip(roles, turns, strict=False)]


CHATS = [chat("A"), chat("Mine.", "A"), chat("A", "B", "C"), chat("Mine.", "A", "B", "C", "D", "E")]


def in_ollama(gguf, model, messages):
    body = {"model": model, "messages": messages, "stream": False, "_debug_render_only": True}
    return requests.post(f"http://{gguf.ollama}/api/chat", json=body).json()["_debug_info"][
        "rendered_template"
    ]


@needs_servers
def test_both_servers_answer_as_predict_does_and_stop(followed, gguf):
    reply, _, said = gguf.outputs
    [choice] = json.loads(reply)["choices"]
    assert followed.answer.startswith("It is ") and choice["finish_reason"] == "stop"
    assert choice["message"]["content"] == said.decode().strip() == followed.answer


@needs_servers
def test_the_export_is_scored_in_llama_server_and_names_no_folder(followed, gguf):
    found, folder = table(gguf.printed), followed.folder / "support-gguf"
    base, original, exported = found["loss"]
    chrf = tunestream.load(followed.best.parent).best.test
    assert found["chrF"][1:] == pytest.approx([chrf, chrf], rel=0.05) and found["chrF"][0] < chrf / 2
    assert abs(exported - original) < (base - original) / 100
    assert found["size, MB"][1] < found["size, MB"][0] / 2 and "writes a chat as" not in gguf.printed
    assert {file.name for file in folder.iterdir()} == {"model.gguf", "Modelfile", "README.md", "study.yaml"}
    assert [file for file in folder.iterdir() if b"secret client" in file.read_bytes()] == []
    assert (followed.best / "tokenizer.model").read_bytes() == Path("base/tokenizer.model").read_bytes()


@needs_servers
def test_both_servers_write_a_chat_as_training_did(followed, gguf):
    tokenizer = AutoTokenizer.from_pretrained(followed.best)
    for messages in CHATS:
        trained = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        served = requests.post(f"http://{gguf.llama}/apply-template", json={"messages": messages}).json()
        assert "<s>" + in_ollama(gguf, "support", messages) == "<s>" + served["prompt"] == trained
        assert "Customer: A" in trained and (SYSTEM in trained) != ("Mine." in trained)
    body = {"model": "support", "messages": CHATS[0], "stream": False, "options": {"num_predict": 1}}
    counted = requests.post(f"http://{gguf.ollama}/api/chat", json=body).json()["prompt_eval_count"]
    assert counted == len(tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True)["input_ids"])


THINKING = CHATML.replace("assistant\n", "assistant\n<think>")
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' else '' }}"
    "{{ m.content }}{% endfor %}"
)


@needs_servers
@pytest.mark.parametrize("template", [THINKING, SYSTEM_LAST], ids=["thinking", "system last"])
def test_a_modelfile_follows_a_template_whose_last_turn_differs(template, gguf, tmp_path):
    tokenizer = tiny_tokenizer(template)
    shutil.copy("support-gguf/model.gguf", tmp_path)
    (tmp_path / "Modelfile").write_text(modelfile(tokenizer, [2], "", chats=True))
    output_of("ollama", "create", "other", "--file", tmp_path / "Modelfile")
    for messages in CHATS:
        trained = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert in_ollama(gguf, "other", messages) == trained


@needs_servers
def test_the_server_scores_unlikely_tokens_and_halves_of_characters(followed, gguf):
    tokenizer = AutoTokenizer.from_pretrained(followed.best)
    ids = torch.tensor(tokenizer.encode("It is 緑の草 or so."))
    trained = torch.arange(len(ids)) > 2
    logits = AutoModelForCausalLM.from_pretrained(followed.best)(ids[None]).logits[0, 2:-1].detach()
    with llama_server(Path("support-gguf/model.gguf"), tokenizer, 256) as server:
        found = server.log_probabilities([Tokens(ids.numpy(), trained.numpy())])
    torch.testing.assert_close(
        found, logits.log_softmax(1).gather(1, ids[3:, None])[:, 0], rtol=0.03, atol=0.1
    )


@needs_servers
def test_what_llama_cpp_cannot_take_is_refused_before_the_merge(weak, command, monkeypatch, tmp_path):
    export = ["export", weak.path, "--format", "gguf", "--to", tmp_path]
    monkeypatch.setenv("PATH", PATH)
    assert 'Did you mean "Q4_K_M"' in command(*export, "--quantize", "q4km", status=2)[1]
    err = command(*export, status=2)[1]
    assert "pre-tokenizer was not recognized" in err and "Merging" not in err and not os.listdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "llama-tokenize and convert_hf_to_gguf.py" in command(*export, status=2)[1]


def test_a_merged_model_is_checked_too(followed, monkeypatch):
    monkeypatch.chdir(followed.folder)
    base, original, merged = table(follow(section("vLLM")))["loss"]
    assert merged == pytest.approx(original, rel=1e-3) and original < base
    assert "| in transformers |" in Path("support-model/README.md").read_text()


def test_a_classifier_goes_to_onnx_in_8_bits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": row["prompt"], "label": row["completion"][6:-1]} for row in colour_rows(150)]
    pd.DataFrame(rows).to_csv("tickets.csv", index=False)
    base = str(save_encoder(tmp_path / "base", num_hidden_layers=1, hidden_size=128))
    run, export = section("ONNX Runtime").replace("sentence-transformers/all-MiniLM-L6-v2", base).splitlines()
    follow(run)
    found = table(follow(export))
    assert found["size, MB"][1] < found["size, MB"][0] / 2 and found["accuracy"][2] > found["accuracy"][0]
    exec(section("ONNX Runtime", "python"), names := {})
    assert names["logits"].shape == (2, 6) and capsys.readouterr().out.count("'") == 4
