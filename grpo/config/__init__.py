"""Settings as users give them, and the resolved parts that the rest of the code is handed."""
