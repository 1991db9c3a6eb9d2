"""One file for each kind of layer. `base.py` says what a kind must answer."""
