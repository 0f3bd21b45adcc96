"""Two real processes under `jax.distributed`, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples import multihost

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_two_processes_compute_what_one_does():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    environment |= {"JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, multihost.__file__, "--coordinator", address, "--processes", "2"]
    processes = [
        subprocess.Popen([*command, "--id", i], env=environment, stdout=subprocess.PIPE, text=True)
        for i in "01"
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]

    expected = multihost.job(*multihost.dataset(64))
    assert expected["loss"][1] < expected["loss"][0] / 10
    for result in (json.loads(output.splitlines()[-1]) for output in outputs):
        assert (result["scale"], result["checksum"]) == (expected["scale"], expected["checksum"])
        assert result["loss"] == pytest.approx(expected["loss"], rel=0.05)
