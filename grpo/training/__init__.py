"""From advantages to updated weights: batches, the reference, the learning rate, and who holds the device."""
