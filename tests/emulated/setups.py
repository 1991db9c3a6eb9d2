"""Marks that choose what is installed beside the emulated GPU."""

import pytest

LIBRARIES = pytest.mark.emulated(setup="libraries")  # Transformer Engine, fla and mamba-ssm
TORCH_ONLY = pytest.mark.emulated(setup="torch-only")
HOLLOW = pytest.mark.emulated(setup="hollow")  # with the libraries, and tensors that have no values
