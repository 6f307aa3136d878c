"""Process groups on this machine alone, for the demo, the tests and the benchmarks."""

import os
import socket
import sys
from typing import Final

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

LOOPBACK: Final = "127.0.0.1"


def host_store() -> TCPStore:
    """A store on a free loopback port. Processes started after this also keep their collectives on loopback."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    # Left to open its own socket, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0), backlog=2048)
    port = listener.getsockname()[1]
    # In torch 2.7, only the older of the two servers can take a socket.
    use_libuv = torch.__version__ >= "2.8"
    return TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=use_libuv
    )


def init_group(backend: str, local_rank: int, local_size: int, port: int | None) -> None:
    """Join the default group through the hosted store at `port`, or for None as torchrun says."""
    if port is None:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=TCPStore(LOOPBACK, port), rank=local_rank, world_size=local_size)
