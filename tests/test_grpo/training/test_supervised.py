"""--sft, against transformers' own loss."""

from dataclasses import replace

import pyarrow
import pytest
import torch
import transformers as hf

import chats
import grpo
import reference
import runs
import tiny
from chats import END, call, text_of
from emulated import loop
from grpo.config.schema import DataSettings
from grpo.data.demonstrations import DemonstrationTokenizer
from grpo.data.rows import ColumnChoice
from megatron_bridge.checkpoint.load import CheckpointReader
from megatron_bridge.source import Source

# With transformers' tag, so that its own mask is the reference.
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


CALL = {"type": "function", "function": {"name": "echo", "arguments": {"text": "hi"}}}
DIALOGUES = [
    [user("a"), assistant("one")],
    [{"role": "system", "content": "s"}, user("b"), assistant("two"), user("and?"), assistant("three more")],
    [user("c"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "hi"}, assistant("hi")],
]
HELD_OUT = [[user("d"), assistant("four"), user("so"), assistant("five")]]


def transformers_loss(model, folder, dialogues):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    options = dict(chat_template=MARKED, return_assistant_tokens_mask=True, padding=True, return_tensors="pt")
    batch = tokenizer.apply_chat_template(dialogues, **options)
    labels = torch.where(batch.pop("assistant_masks").bool(), batch["input_ids"], -100)
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


def test_the_loss_and_the_gradient_are_transformers(chat_model, tmp_path):
    """On two ranks. Options of the policy loss have no say, and the template goes into both kinds of export."""
    (tmp_path / "t.jinja").write_text(MARKED)
    data = runs.write_records(tmp_path / "d.jsonl", [{"messages": messages} for messages in DIALOGUES])
    held_out = runs.write_records(tmp_path / "e.jsonl", [{"messages": messages} for messages in HELD_OUT])
    run = tmp_path / "run"
    settings = dict(sft=True, data=data, eval_data=held_out, chat_template_file=tmp_path / "t.jinja", steps=1)
    settings |= dict(prompts_per_step=3, loss="gspo", temperature=0.5)
    printed = runs.train(2, model=chat_model, output=run, **loop.SETTINGS | settings)
    assert "held-out loss" in printed and not runs.metrics(run, "train/reward")

    model = tiny.load(chat_model)
    held_out_loss = transformers_loss(model, chat_model, HELD_OUT).item()
    assert runs.metrics(run, "eval/loss")[0] == pytest.approx(held_out_loss, rel=1e-5)
    loss = transformers_loss(model, chat_model, DIALOGUES)
    assert runs.metrics(run, "train/loss") == [pytest.approx(loss.item(), rel=1e-5)]
    loss.backward()
    saved = CheckpointReader(run / "checkpoints" / "step_000001")
    for name, expected in reference.gradients(model).items():
        assert (saved.whole("exp_avg", name) - expected).norm() < loop.TOLERANCE * expected.norm(), name

    (tmp_path / "t.jinja").unlink()
    runs.succeeded(runs.start("export", [run, "--output", tmp_path / "exported"]))
    for folder in (run / "hf", tmp_path / "exported"):
        assert hf.AutoTokenizer.from_pretrained(folder).chat_template == MARKED


def trained_text(model, record, template=None, **reading):
    reading = DataSettings(sft=True, **reading)
    tokenizer = DemonstrationTokenizer(replace(Source.open(str(model)), chat_template=template), reading)
    prompt = tokenizer.prompt(ColumnChoice.of(reading).row(record))
    return [text_of(ids[mask]) for ids, mask in prompt.demonstration]


def test_the_forms_of_a_demonstration(chat_model):
    assert trained_text(chat_model, {"prompt": "q", "completion": "r"}) == [f"r{END}"]
    assert trained_text(chat_model, {"prompt": "q", "messages": DIALOGUES[0]}) == [f"one{END}"]
    assert trained_text(chat_model, {"question": "q", "answer": 7}, answer_column="answer") == [f"7{END}"]
    assert trained_text(chat_model, {"prompt": "q", "completion": "r"}, chat_template=False) == ["r</s>"]
    few_shot = {"prompt": [*DIALOGUES[0], user("q")], "completion": [assistant("r")]}
    assert trained_text(chat_model, few_shot) == [f"r{END}"]
    as_openai_stores_it = CALL | {"function": {"name": "echo", "arguments": '{"text": "hi"}'}}
    record = {"messages": [user("q"), assistant(None, tool_calls=[as_openai_stores_it]), user("unanswered")]}
    assert trained_text(chat_model, record) == [call("echo", text="hi") + END]


def test_only_replies_are_trained_where_the_template_rewrites_the_history(chat_model):
    """As Mistral's, it has the system message in a last message of the user's."""
    moves = "{% if m.role == 'user' and loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}"
    template = chats.TEMPLATE.replace("{{ m.content }}", moves).replace("in messages", "in messages[1:]")
    assert trained_text(chat_model, {"messages": DIALOGUES[1]}, template) == [f"two{END}", f"three more{END}"]
    in_a_row = {"messages": [user("q"), assistant("a"), assistant("b")]}
    assert trained_text(chat_model, in_a_row) == [f"a{END}b{END}"]


def test_a_template_that_drops_a_replys_thinking_is_refused(chat_model):
    with pytest.raises(grpo.UserError, match="leaves out part of a reply"):
        trained_text(chat_model, {"prompt": "q", "completion": "a</think>b"}, chats.STRIPS_THINKING)


def test_parquet_adds_no_arguments_to_a_call(chat_model):
    other = {"type": "function", "function": {"name": "roll", "arguments": {"sides": 6}}}
    rows = [{"messages": [user("q"), assistant("", tool_calls=[made])]} for made in (CALL, other)]
    assert trained_text(chat_model, pyarrow.Table.from_pylist(rows).to_pylist()[0]) == [call("echo", text="hi") + END]


def test_thinking_that_a_later_turn_hides_is_still_trained(chat_model):
    hides = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    record = {"messages": [user("q"), assistant("a</think>b"), user("r"), assistant("c</think>d")]}
    template = chats.TEMPLATE.replace("{{ m.content }}", hides)
    assert trained_text(chat_model, record, template) == [f"a</think>b{END}", f"c</think>d{END}"]


@pytest.mark.parametrize("role", ["Assistant", " assistant ", "gpt"])
def test_a_reply_under_another_role_is_refused(chat_model, role):
    record = {"messages": [user("q"), {"role": role, "content": "a"}, user("r"), assistant("b")]}
    with pytest.raises(ValueError, match=f"has the role '{role}'. Rename it"):
        trained_text(chat_model, record)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        (dict(), "no reply for --sft to train on"),
        (dict(answer_column="answer", max_total_tokens=9), "--max-total-tokens is 9"),
        (dict(agent=f"{chats.CODE}:ask_again"), "no use for --agent"),
    ],
)
def test_refusals(chat_model, settings, says, tmp_path):
    with pytest.raises(grpo.UserError, match=says):
        grpo.train(model=chat_model, sft=True, output=tmp_path, **settings)
