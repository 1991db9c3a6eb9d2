"""Files as people save them give the same prompts as clean ones, or a message that names the line."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from grpo.config.schema import DataSettings
from grpo.data import row_store
from grpo.data.loader import DataLoader, PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.row_store import open_rows
from grpo.data.rows import ColumnChoice, Row
from megatron_bridge.errors import UserError
from megatron_bridge.source import Source

CHAT = [{"role": "user", "content": "Q"}]


def read(path, for_evaluation=False, **settings):
    rows = open_rows(str(path), DataSettings(**settings), for_evaluation)
    return [(rows[i].prompt, rows[i].columns.get("answer")) for i in range(len(rows))]


def save(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


cells = st.one_of(
    st.sampled_from(["007", "1/2", "1,5", "NaN", "café"]),
    st.text("ab ,;|\"\t\n'5", min_size=1).map(str.strip).filter(bool),
)


@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    kind=st.sampled_from([",", ";", "\t", "jsonl", "json"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([("prompt", "answer"), ("Question", "ANSWER"), (" Problem ", "Solution")]),
    title=st.sampled_from(["", "My questions\n\n", "sep=;\n", "Question\n"]),
    blank_rows=st.booleans(),
)
def test_any_way_of_saving_gives_the_same_rows(
    tmp_path_factory, rows, kind, encoding, newline, header, title, blank_rows
):
    records = [dict(zip(header, row, strict=True)) for row in rows]
    if kind == "json":
        text = json.dumps(records, indent=1, ensure_ascii=False)
    elif kind == "jsonl":
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" * (1 + blank_rows) for record in records)
    else:
        table = io.StringIO()
        csv.writer(table, delimiter=kind, lineterminator="\n").writerows([header, *[("", "")] * blank_rows, *rows])
        text = title + table.getvalue()
    file = tmp_path_factory.getbasetemp() / f"saved.{kind if 'json' in kind else 'csv'}"
    assert read(save(file, text.replace("\n", newline).encode(encoding))) == rows


@given(
    st.one_of(st.binary(max_size=60), st.text('{}[]":,\n prompt', max_size=40).map(str.encode)),
    st.sampled_from(["jsonl", "json", "csv", "parquet"]),
)
def test_any_bytes_give_rows_or_a_message(tmp_path_factory, content, suffix):
    file = save(tmp_path_factory.getbasetemp() / f"any.{suffix}", b"prompt,answer\n" * (suffix == "csv") + content)
    try:
        assert all(prompt for prompt, _ in read(file))
    except UserError as error:
        assert file.name in str(error)


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        (dict(prompt=CHAT, reward_model={"ground_truth": "7"}, data_source="x"), {}, (CHAT, "7")),  # verl
        (dict(prompt=CHAT, solution="7"), {}, (CHAT, "7")),  # TRL
        (dict(input="Q", output="7"), {}, ("Q", "7")),  # NeMo RL
        (dict(problem="Q", expected_answer="7"), {}, ("Q", "7")),
        (dict(messages=[*CHAT, {"role": "assistant", "content": "7"}]), {}, (CHAT, "7")),
        (dict(question="Q", answer="So\n#### 7"), {}, ("Q", "So\n#### 7")),  # GSM8K
        (dict(problem="Q", solution="long", answer=0), {}, ("Q", 0)),
        (dict(prompt=json.dumps(CHAT)), {}, (CHAT, None)),
        (dict(q="Q", a="7", answer="8"), dict(prompt_column="Q", answer_column="a"), ("Q", "7")),
        (
            dict(question="Q", answer="7"),
            dict(prompt_template=r"{prompt} in \boxed{answer} {}"),
            (r"Q in \boxed{answer} {}", "7"),
        ),
        (dict(instruction="Do", input="Q"), dict(prompt_template="{instruction}: {input}"), ("Do: Q", None)),
        (dict(prompt=CHAT), dict(prompt_template="{prompt}!"), ([{"role": "user", "content": "Q!"}], None)),
    ],
)
def test_columns(tmp_path, record, settings, expected):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "d.parquet")
    for file in (tmp_path / "d.parquet", save(tmp_path / "d.jsonl", json.dumps(record))):
        assert read(file, **settings) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
        ("d.jsonl", '{"prompt": "a"}\n{"prompt": ""}', "line 2: 'prompt' must be text"),
        ("d.jsonl", '{"text": "a"}', "line 1: none of text is known as the prompt"),
        ("d.jsonl", '{"question": "a", "problem": "b"}', "line 1: both 'question' and 'problem'"),
        ("d.jsonl", '{"prompt": "a"}\n' + "x" * (9 << 20), "line 2: the row is larger than the limit of 8 MiB"),
        ("d.jsonl", '{"prompt": "é"}\n'.encode() + '{"prompt": "é"}'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("d.jsonl", '{"prompt": "Сколько"}'.encode("cp1251"), "give its --encoding"),
        ("d.jsonl", "\n", "has no rows"),
        ("d.json", '[{"prompt": "a"},\n{"prompt": }]', "line 2: not valid JSON"),
        ("d.csv", 'Title\nprompt,answer\n"a\nb",1\nc,1,000\n', "line 5: the row has 3 cells and the header 2"),
        ("d.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: the row can't be read"),
        ("d.csv", "prompt,answer,Answer\na,1,2\n", "'answer' is there twice"),
        ("d.csv", "a,1\nb,2\n", "has no header"),
        ("d.xlsx", "PK", "no known format"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_messages(tmp_path, name, content, message):
    with pytest.raises(UserError) as caught:
        read(save(tmp_path / name, content))
    assert name in str(caught.value) and message in str(caught.value)


def test_folders_globs_and_saved_data_sets(tmp_path):
    import datasets

    (tmp_path / "files").mkdir()
    for name in ("train-1", "train-0", "test"):
        save(tmp_path / "files" / f"{name}.jsonl", json.dumps({"prompt": name}))
    splits = {"train": ["train-0", "train-1"], "test": ["test"]}
    datasets.DatasetDict({k: datasets.Dataset.from_dict({"prompt": v}) for k, v in splits.items()}).save_to_disk(
        tmp_path / "set"
    )
    for folder in (tmp_path / "files", tmp_path / "set"):
        assert read(folder) == [("train-0", None), ("train-1", None)]
        assert read(folder, for_evaluation=True) == [("test", None)]
    assert len(read(tmp_path / "files" / "*.jsonl")) == 3


def test_large_data_is_converted_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(row_store, "IN_MEMORY", 0)
    monkeypatch.setattr(row_store.tempfile, "tempdir", str(tmp_path))
    file = save(tmp_path / "d.csv", "prompt,answer\na,1\nb,\n")
    assert read(file) == [("a", "1"), ("b", None)]
    with monkeypatch.context() as patched:
        patched.setattr(row_store, "_convert", None)
        assert open_rows(str(file), DataSettings()).missing_columns == {"answer": f"{file}, line 3"}
    assert read(save(file, "prompt,answer\nc,22\n")) == [("c", "22")]


def tokenizer(folder, **settings):
    return Tokenizer(Source.open(str(folder)), DataSettings(**settings))


def test_one_start_token_for_chat_and_plain_prompts(models, tmp_path):
    base = tiny.write(tmp_path, "llama")
    (base / "chat_template.jinja").unlink()
    cases = [
        (models("llama"), {}, "Q", "<s>u:Q\na:"),
        (
            models("llama"),
            dict(system_prompt="S", chat_template_args={"enable_thinking": False}),
            CHAT,
            "<s>s:S\nu:Q\nA:",
        ),
        (models("llama"), dict(chat_template=False), "Q", "<s>Q"),
        (base, {}, "<s>Q", "<s>Q"),
        (base, dict(system_prompt="S"), CHAT, "<s>S\n\nQ"),
    ]
    for folder, settings, given_prompt, text in cases:
        prompt = tokenizer(folder, **settings).prompt(Row(given_prompt, {}))
        assert prompt.text == text == "".join(tiny.TOKENS[i] for i in prompt.ids)
        assert prompt.ids.tolist().count(0) == 1


def test_every_row_is_seen_and_long_ones_are_counted(models, tmp_path):
    text = "".join(json.dumps({"prompt": "x" * 50 if i == 7 else str(i)}) + "\n" for i in range(31))
    rows = open_rows(str(save(tmp_path / "d.jsonl", text)), DataSettings())
    prompts = PromptSet("train", rows, np.arange(31), tokenizer(models("llama")), 20)
    loader, steps, dropped = DataLoader(prompts, seed=0), [], 0
    for _ in range(15):
        resumed = DataLoader(prompts, seed=0, position=loader.position)
        drawn, too_long = loader.draw(16)
        assert [p.text for p in resumed.draw(16)[0]] == [p.text for p in drawn]
        steps.append([prompt.row.prompt for prompt in drawn])
        dropped += too_long
    assert len(set(steps[0] + steps[1][:14])) == 30
    assert set(Counter(prompt for step in steps for prompt in step).values()) == {8}
    assert dropped == loader.position - 240 in (7, 8)


def test_a_misspelt_placeholder_is_refused():
    with pytest.raises(ValueError, match="Did you mean question"):
        ColumnChoice(template="{qestion}").row({"question": "Q"})
