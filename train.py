"""See `python train.py --help`."""

from grpo.commands.train import main

if __name__ == "__main__":
    main()
