"""See `python train.py --help`."""

from grpo.cli.train import main

if __name__ == "__main__":
    main()
