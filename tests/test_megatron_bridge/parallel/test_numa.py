"""Binding a rank to its GPU's NUMA node, on a made-up machine of two sockets."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megatron_bridge.parallel import numa

SECOND_SOCKET = set(range(32, 48))
ALL_CORES = set(range(48))


@pytest.mark.parametrize(
    ("mask", "allowed", "ranks", "expected"),
    [
        ("0000ffff,00000000\n", ALL_CORES, 4, SECOND_SOCKET),
        ("0000ffff,00000000\n", set(range(28, 40)), 1, set(range(32, 40))),  # within what Slurm gave
        ("0000ffff,00000000\n", set(range(36)), 4, set(range(36))),  # too few of those are near the GPU
        ("0000ffff,ffffffff\n", ALL_CORES, 1, ALL_CORES),  # one node
        (None, ALL_CORES, 1, ALL_CORES),  # a virtual machine that does not tell
    ],
)
def test_every_thread_is_bound_and_then_freed(tmp_path, mask, allowed, ranks, expected):
    if mask:
        (tmp_path / "0001:9b:00.0").mkdir()
        (tmp_path / "0001:9b:00.0/local_cpus").write_text(mask)
    gpu = SimpleNamespace(pci_domain_id=1, pci_bus_id=0x9B, pci_device_id=0)
    world = SimpleNamespace(device=torch.device("cuda", 0), all_gather_in_node=lambda cores: [cores] * ranks + [{0}])
    is_over = threading.Event()
    other_thread = threading.Thread(target=is_over.wait, daemon=True)
    other_thread.start()
    cores = dict.fromkeys((threading.get_native_id(), other_thread.native_id), allowed)
    threads = list(cores)
    with (
        mock.patch.object(numa, "PCI_DEVICES", tmp_path),
        mock.patch("torch.cuda.get_device_properties", return_value=gpu),
        mock.patch("os.sched_getaffinity", return_value=allowed),
        mock.patch("os.sched_setaffinity", cores.__setitem__),
    ):
        with numa.bound_to_numa_node(world):
            assert [cores[thread] for thread in threads] == [expected] * 2
        assert [cores[thread] for thread in threads] == [allowed] * 2
    is_over.set()
