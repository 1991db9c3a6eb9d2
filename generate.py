"""See `python generate.py --help`."""

from grpo.cli.generate import main

if __name__ == "__main__":
    main()
