"""The model that the KL term holds the policy to: the one that the run started from."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from megatron_bridge.model import Model
from megatron_bridge.options import ModelOptions
from megatron_bridge.packing.packer import Batch
from megatron_bridge.parallel.world import World
from megatron_bridge.source import Source
from megatron_bridge.spec.layout import Layout
from megatron_bridge.trainer import Trainer
from megatron_bridge.weights.offload import Offloader


class Reference:
    """A second model, which waits in host memory. Under LoRA it is the policy without its adapters."""

    def __init__(self, source: Source, world: World, layout: Layout, options: ModelOptions) -> None:
        """Build this before the trainer, while the device has room."""
        self.model = None
        self.weights = Offloader([])
        if not options.lora:
            self.model = Model(source, world, layout, replace(options, recompute="none"))
            self.model.quantizer.round_parameters()
            if world.device.type == "cuda":
                self.weights = Offloader([parameter for _, parameter in self.model.parameters], is_constant=True)
                self.weights.offload()

    def add_logprobs(self, batches: list[Batch], trainer: Trainer) -> None:
        """As the loss input `reference_logprobs`."""
        with self._loaded(trainer) as model:
            for batch in batches:
                batch.add_loss_input("reference_logprobs", model.logprobs(batch))

    @contextlib.contextmanager
    def _loaded(self, trainer: Trainer) -> Iterator[Model]:
        if self.model is None:
            assert trainer.model.adapters is not None
            with trainer.model.adapters.disabled():
                yield trainer.model
        elif not self.weights.is_offloaded:
            yield self.model
        else:  # it takes the place of the gradients, which are not in use yet
            gradients = Offloader(trainer.gradient_tensors(), keep_values=False)
            gradients.offload()
            torch.cuda.empty_cache()  # or the weights would break up the gradients' blocks
            self.weights.onload()
            yield self.model
            self.weights.offload()
            gradients.onload()
