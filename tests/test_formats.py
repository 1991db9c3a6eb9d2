"""What users stored with a release opens whole. See formats/README.md."""

import shutil
from pathlib import Path

import pytest

import runs

KEPT = Path(__file__).parent / "formats"


@pytest.mark.parametrize("kept", sorted(KEPT.glob("format_*")), ids=lambda path: path.name)
def test_every_released_format_resumes(kept, tmp_path):
    run = Path(shutil.copytree(kept / "run", tmp_path / "run"))
    argv = [
        "--config",
        run / "config.yaml",
        *runs.flags(model=kept / "model", rollouts=kept / "rollouts", output=run, steps=2, ep=1),
    ]
    assert "Resuming after step 1" in runs.succeeded(runs.start("train", argv))
    assert runs.update_error(run, kept / "after_step_2", kept / "model") < 1e-3
    assert [line["step"] for line in runs.metrics(run)] == [1, 2]
