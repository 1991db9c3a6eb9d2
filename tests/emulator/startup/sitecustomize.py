"""Python imports this as it starts, if its folder is on PYTHONPATH."""

import emulator

emulator.install()
