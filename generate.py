"""See `python generate.py --help`."""

from grpo.commands.generate import main

if __name__ == "__main__":
    main()
