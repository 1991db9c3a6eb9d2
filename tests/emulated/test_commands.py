"""The commands other than train.py, where the GPU's libraries are installed."""

import pytest

import reference
import runs
import tiny
from emulated.setups import LIBRARIES

pytestmark = LIBRARIES


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_5", "float32"), ("nemotron_h", "bfloat16")])
def test_check(models, family, dtype):
    """Its reference runs on the host, and so must not take fla's or mamba-ssm's kernels."""
    argv = runs.flags(model=models(family), dtype=dtype, tp=2)
    assert "matches transformers" in runs.succeeded(runs.start("check", argv, ranks=2))


def test_generate(models, tmp_path):
    source = models("qwen3_moe")
    file = tmp_path / "samples.jsonl"
    settings = dict(dtype="float32", rows=2, group_size=2, max_new_tokens=4, reward=runs.SMALL["reward"])
    runs.succeeded(runs.start("generate", runs.flags(model=source, output=file, **settings)))
    records = runs.lines(file)
    assert len(records) == 4
    model = tiny.load(source)
    for record in records:
        expected = reference.chosen(reference.completion_logprobs(model, record), record)
        assert record["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_export(models, tmp_path):
    run = tmp_path / "run"
    runs.train(model=models("qwen3"), rollouts=runs.write_replay(tmp_path / "replay", 1), output=run)
    runs.succeeded(runs.start("export", [run, "--output", tmp_path / "again"]))
    runs.assert_identical(runs.tensors(tmp_path / "again"), runs.tensors(run / "hf"))
