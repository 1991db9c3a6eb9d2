"""The programs: read the command line, and call the rest."""
