"""Training with quantized weights, and exporting them."""
