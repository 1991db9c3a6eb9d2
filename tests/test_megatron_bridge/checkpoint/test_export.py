"""Exports, which transformers loads."""

import shutil

import torch

import reference
import runs
import tiny
from ranks import on_ranks


def export_untrained(jobs):
    import on_rank

    for source, layout, dtype, folder in jobs:
        on_rank.trainer(source, layout, dtype=dtype).export(folder)


def stack_experts(source, folder):
    """As Qwen3.5 is published."""
    tiny.load(source).save_pretrained(folder, save_original_format=False, max_shard_size="1MB")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in runs.tensors(folder)
    return folder


def test_export_before_training_is_the_source(models, tmp_path):
    cases = [(models(family), layout, "float32") for family in tiny.FAMILIES for layout in (dict(tp=2), {})]
    cases += [
        (models("granitemoe", dtype=torch.bfloat16), dict(ep=2), "float32"),
        (models("llama"), dict(pp=2), "bfloat16"),
        (stack_experts(models("qwen3_5_moe"), tmp_path / "stacked"), dict(tp=2, etp=2), "float32"),
    ]
    jobs = [(*case, tmp_path / str(i)) for i, case in enumerate(cases)]
    on_ranks(2, export_untrained, jobs)
    for source, _, _, folder in jobs:
        runs.assert_identical(runs.tensors(folder), runs.tensors(source))
        side_files = [
            {k: v for k, v in runs.contents(f).items() if "safetensors" not in k.name} for f in (folder, source)
        ]
        assert side_files[0] == side_files[1]


def test_an_export_of_several_files_loads(models, tmp_path):
    from megatron_bridge.checkpoint.hf_export import write_tensors

    write_tensors(tmp_path, runs.tensors(models("qwen3")).items(), file_bytes=100_000)
    shutil.copy(models("qwen3") / "config.json", tmp_path)
    assert len(list(tmp_path.glob("model-0*-of-0*.safetensors"))) > 3
    runs.assert_identical(reference.stored(tiny.load(tmp_path)), runs.tensors(models("qwen3")))
