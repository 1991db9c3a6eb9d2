"""Keeping a GPU's float32 products in float32. Its libraries round the factors to TF32, which has 10 bits of 23."""

import os


def forbid_tf32_in_cublas() -> None:
    """Transformer Engine has no option for this. Call it before the first product, since cuBLAS may look only once."""
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def forbid_tf32() -> None:
    """Also in Triton's kernels, such as fla's and mamba-ssm's."""
    forbid_tf32_in_cublas()
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
