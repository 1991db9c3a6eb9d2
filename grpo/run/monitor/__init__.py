"""What a run tells of itself: metrics, the console, and warnings."""
