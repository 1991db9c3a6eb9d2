"""The modules that go into the slots of megatron-core's layers."""
