"""The torch modules that megatron-core lacks, and the builder that puts a model together."""
