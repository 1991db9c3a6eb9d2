"""Shipped configs: `--recipe NAME` reads NAME.yaml from here."""
