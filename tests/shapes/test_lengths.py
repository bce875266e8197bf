import pytest
from encoding import Outcome, assistant, call, result, system, tool, user
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tunestream.data.rows import Passage
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.tokenising.vocabulary import Vocabulary

END = "<|im_end|>"


@pytest.fixture(scope="module")
def bert():
    words = ["[UNK]", "[CLS]", "[SEP]", "tide", "ferry"]
    backend = Tokenizer(
        models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]")
    )
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return PreTrainedTokenizerFast(tokenizer_object=backend, cls_token="[CLS]", sep_token="[SEP]")


def exchanges(count):
    return [turn for i in range(count) for turn in (user(f"Ask {i} " + "x" * (i % 7)), assistant(f"Say {i}"))]


@given(
    text=st.lists(
        st.sampled_from(["the sky", " ", ". ", "\n", "\n\n", "\r\n\r\n", "語", "🙂", "x" * 30]), max_size=60
    ),
    max_length=st.integers(12, 50),
)
def test_plain_text_is_never_cut_off(tokenizer, text, max_length):
    text = "Start" + "".join(text)
    got = Outcome(tokenizer, [{"text": text}], max_length=max_length)
    assert "".join(got.texts) == text + END
    assert all(2 <= len(ids) <= max_length for ids in got.ids)
    assert all(
        example.tokens.trained.tolist() == [False] + [True] * (len(example) - 1) for example in got.examples
    )
    assert not got.remarks


def test_long_text_is_split_at_paragraph_ends_and_each_passage_has_its_own_group(tokenizer):
    paragraphs = [f"Paragraph {i}. It has\ntwo lines{'!' * (i % 9)}\n\n" for i in range(40)]
    got = Outcome(tokenizer, [{"text": Passage("".join(paragraphs))}], max_length=100)
    assert "".join(got.texts) == "".join(paragraphs)
    assert all(text.startswith("Paragraph") and text.endswith("\n\n") for text in got.texts)
    assert min(map(len, got.ids[:-1])) > 55
    assert len(set(got.groups)) == len(got.groups) > 10
    assert got.groups[1:2] == Outcome(tokenizer, [{"text": got.texts[1]}]).groups


def test_a_paragraph_that_is_too_long_is_split_at_sentences(tokenizer):
    got = Outcome(tokenizer, [{"text": Passage("The sky is blue. " * 30 + "So it is.")}], max_length=40)
    assert all(text.endswith(".") for text in got.texts)


def test_a_huge_row_is_kept_whole(tokenizer):
    text = "The sky is blue.\n\n" * 9000
    got = Outcome(tokenizer, [{"text": text, "book": "one"}], max_length=512, group="book")
    assert "".join(got.texts) == text + END
    assert len(set(got.groups)) == 1


@pytest.mark.parametrize("max_length", [60, 90, 200])
def test_a_long_chat_is_split_at_its_turns_and_every_answer_is_trained_once(tokenizer, max_length):
    got = Outcome(tokenizer, [{"messages": [system("Obey"), *exchanges(30)]}], max_length=max_length)
    assert [run for runs in got.trained for run in runs] == [f"Say {i}{END}" for i in range(30)]
    assert all(text.startswith(f"<|im_start|>system\nObey{END}\n<|im_start|>user\nAsk") for text in got.texts)
    assert all(max_length - 32 < len(ids) <= max_length for ids in got.ids[:-1])
    assert len(set(got.groups)) == 1
    assert got.remarks == {remarks.SPLIT: 1}


def test_one_turn_that_is_too_long_costs_a_chat_only_that_turn(tokenizer):
    messages = [
        *exchanges(1),
        user("x" * 200),
        assistant("Lost"),
        user("Go"),
        assistant("y" * 200),
        *exchanges(1),
    ]
    got = Outcome(tokenizer, [{"messages": messages}], max_length=50)
    assert [runs[0][:5] for runs in got.trained] == ["Say 0", "yyyyy", "Say 0"]
    assert got.remarks == {remarks.SPLIT: 1, remarks.DROPPED: 1, remarks.CUT: 1}


def test_a_part_that_starts_with_a_tools_result_repeats_the_request_and_the_call(tokenizer):
    steps = [
        turn for i in range(5) for turn in (assistant("", tool_calls=[call(f"f{i}", "{}")]), result(f"r{i}"))
    ]
    got = Outcome(tokenizer, [{"messages": [user("Request"), *steps, assistant("Done")]}], max_length=190)
    assert len(got.texts) > 2
    assert all("Request" in text for text in got.texts)
    assert all(f'"f{i}"' in text for text in got.texts for i in range(5) if f"\nr{i}" in text)
    assert sum(map(len, got.trained)) == 6


def test_a_long_answer_is_cut_and_a_long_prompt_is_dropped(tokenizer):
    rows = [{"prompt": "Go", "completion": "y" * 99}, {"prompt": "x" * 99, "completion": "Lost"}]
    got = Outcome(tokenizer, rows, max_length=40)
    assert [len(ids) for ids in got.ids] == [40]
    assert set(got.trained[0][0]) == {"y"}
    assert (got.encoded.remarks, got.skipped) == ([(0, remarks.CUT), (1, remarks.DROPPED)], {})


def test_a_huge_chat_never_goes_to_the_tokenizer_whole(tokenizer, monkeypatch):
    lengths, encode = [], Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary, "encode", lambda self, texts: lengths.extend(map(len, texts)) or encode(self, texts)
    )
    rows = [{"prompt": "Go", "completion": "so " * 200_000}, {"messages": exchanges(1500)}]
    got = Outcome(tokenizer, rows, max_length=1024)
    assert max(lengths) < 70_000
    assert [run for runs in got.trained[1:] for run in runs] == [f"Say {i}{END}" for i in range(1500)]
    assert got.remarks == {remarks.CUT: 1, remarks.SPLIT: 1}


def test_losing_only_the_line_break_after_the_last_turn_is_no_cut(tokenizer):
    rows = [{"messages": exchanges(1)}]
    got = Outcome(tokenizer, rows, max_length=len(Outcome(tokenizer, rows).ids[0]) - 1)
    assert (got.trained, got.remarks) == ([["Say 0" + END]], {})


def test_uncalled_tools_make_room_for_the_answer(tokenizer):
    messages = [user("Go"), assistant("", tool_calls=[call("f9")])]
    got = Outcome(
        tokenizer, [{"messages": messages, "tools": [tool(f"f{i}") for i in range(12)]}], max_length=700
    )
    assert got.trained[0][0].endswith(END)
    assert [f'{{"name": "f{i}", "description"' in got.texts[0] for i in (0, 8, 9)] == [True, False, True]
    assert got.remarks[remarks.TOOLS_LEFT_OUT] == 1


def test_a_long_pair_loses_the_same_early_turns_on_both_sides(tokenizer):
    row = {"prompt": [system("Obey"), *exchanges(20), user("Last")], "chosen": "Yes", "rejected": "No " * 9}
    got = Outcome(tokenizer, [row], "dpo", max_length=120)
    chosen, rejected = got.examples[0].tokens, got.examples[0].rejected
    start = chosen.trained.argmax()
    assert start == rejected.trained.argmax()
    assert chosen.ids[:start].tolist() == rejected.ids[:start].tolist()
    assert all(words in got.texts[0] for words in ("Obey", "Say 19", "Last"))
    assert (got.runs(rejected), got.remarks) == (["No " * 9 + END], {remarks.CUT: 1})
    assert len(rejected) <= 120


def test_a_pair_that_differs_only_past_max_length_is_dropped(tokenizer):
    row = {"prompt": "Go", "chosen": "y" * 99 + "a", "rejected": "y" * 99 + "b"}
    got = Outcome(tokenizer, [row], "dpo", max_length=50)
    assert (got.ids, got.remarks) == ([], {remarks.DROPPED: 1})


def test_a_text_to_classify_is_tokenised_and_cut_as_at_inference(bert):
    texts = ["Ferry", "tide " * 20]
    got = Outcome(bert, [{"text": text, "label": "a"} for text in texts], "classify", max_length=8)
    assert got.ids == bert(texts, truncation=True, max_length=8).input_ids
    assert got.remarks == {remarks.CUT: 1}
    assert got.encoder.tokenizer.chat_template is None


def test_an_encoder_asked_to_chat_points_to_classify(bert):
    with pytest.raises(InputError, match="--task classify"):
        Outcome(bert, [{"text": "ferry", "label": "a"}])
