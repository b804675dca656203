# Generated from common/tests/cluster.py by `scripts/run sync`. Edit that file, not this one.
"""Four processes in a gloo group on the loopback interface, which run the tests' functions as its ranks."""

import io
import multiprocessing.connection
import os
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from .loading import import_package

# By size, the global ranks of a group. In the smaller ones they differ from the ranks within it.
GROUPS = {1: [2], 2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
# Seconds after which a call counts as hung. On a GPU, a rank may wait while another compiles kernels.
TIMEOUT = 600 if torch.cuda.is_available() else 90


class Cluster:
    """The processes start at the first call, and again after one that left them out of step."""

    def __init__(self, kernel, folders):
        self.package, self.folders = (Path(kernel.__file__).parent, kernel.__name__), folders
        self.processes, self.pipes = [], []

    def start(self):
        context = multiprocessing.get_context("forkserver")  # which imports these once for all of them
        context.set_forkserver_preload(["torch", "pytest", "hypothesis"])
        store = self.folders.mktemp("rendezvous") / "store"
        for rank in GROUPS[4]:
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=serve, args=(rank, store, self.package, theirs), daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []

    def run(self, function, arguments):
        """What `function(kernel, group, *arguments[rank])` returns on each rank of a group of that many."""
        if not self.processes:
            self.start()
        pipes, deadline = [self.pipes[rank] for rank in GROUPS[len(arguments)]], time.monotonic() + TIMEOUT
        results = {}
        try:
            for pipe, each in zip(pipes, arguments, strict=True):
                send(pipe, (function, len(arguments), each))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    results[pipe], failure = receive(pipe)
                    assert failure is None, f"on rank {pipes.index(pipe)}: {failure}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]


def serve(rank, store, package, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    kernel, timeout = import_package(*package), timedelta(seconds=2 * TIMEOUT)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=4, timeout=timeout)
    groups = {size: dist.new_group(ranks, timeout) if size < 4 else None for size, ranks in GROUPS.items()}
    while True:
        function, size, arguments = receive(pipe)
        try:
            send(pipe, (function(kernel, groups[size], *arguments), None))
        except Exception:
            send(pipe, (None, traceback.format_exc()))


def send(pipe, message):
    buffer = io.BytesIO()
    torch.save(message, buffer)  # by value, where `pipe.send` would share memory
    pipe.send_bytes(buffer.getvalue())


def receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def moved(arguments, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return type(error), str(error)


@contextmanager
def traffic():
    """Afterwards, the bytes that this rank put into each all-gather, and those it sent and received point to point."""
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    counts = SimpleNamespace()
    with ExitStack() as stack:
        gathers, batches = (
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in (gather, "batch_isend_irecv")
        )
        yield counts
    operations = [operation for call in batches.call_args_list for operation in call.args[0]]
    counts.gathered = [call.args[1].nbytes for call in gathers.call_args_list]
    counts.sent = sum(each.tensor.nbytes for each in operations if each.op is dist.isend)
    counts.received = sum(each.tensor.nbytes for each in operations if each.op is dist.irecv)
