"""Everything around the algorithm: the folder, metrics, the console, stopping and watching."""
