"""Run a command on the emulated GPU: PYTHONPATH=tests python -m emulator python train.py ..."""

import argparse
import os

import emulator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--torch-only", action="store_true", help="Without Transformer Engine, fla and mamba-ssm.")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
if not args.command:
    parser.error("give a command")
os.execvpe(args.command[0], args.command, os.environ | emulator.environment(with_libraries=not args.torch_only))
