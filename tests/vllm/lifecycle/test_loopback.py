"""An engine on one machine opens no port to the network."""

import ipaddress
import os

import psutil
import pytest

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.source import Source
from stokehold_worker.engine.vllm.starting import environment


@pytest.mark.vllm
def test_an_engine_listens_only_on_loopback(mini):
    family = psutil.Process(mini.supervisor.process.pid).children(recursive=True)
    addresses = [
        one.laddr for process in family for one in process.net_connections() if one.status == "LISTEN"
    ]
    assert addresses  # torch's store and Gloo
    assert [address for address in addresses if not ipaddress.ip_address(address.ip).is_loopback] == []


@pytest.mark.parametrize(
    ("engine", "env", "address"),
    [
        ({"tensor_parallel_size": 2}, {}, "127.0.0.1"),
        ({}, {"VLLM_HOST_IP": "192.0.2.1"}, "192.0.2.1"),
        ({"nnodes": 2, "master_addr": "192.0.2.1"}, {}, None),
        ({"distributed_executor_backend": "ray"}, {}, None),
        ({"kv_transfer_config": {"kv_connector": "NixlConnector"}}, {}, None),
    ],
)
def test_an_engine_that_spans_machines_keeps_its_address(monkeypatch, engine, env, address):
    monkeypatch.setattr(os, "environ", {})
    environment.before_import(ModelSettings(name="m", model="any", engine=engine, env=env), Source())
    assert os.environ.get("VLLM_HOST_IP") == address
    assert ("NCCL_SOCKET_IFNAME" in os.environ) == bool(address)
