"""Scheduling of a sweep's points on a Dask cluster. Workers only compute; the client process writes."""

import contextlib
import logging
import uuid
from collections.abc import Generator
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin, as_completed, get_worker

from hwnoise.core.errors import HwnoiseError, InputError
from hwnoise.workflows.sweeps.points import Batch, Job
from hwnoise.workflows.sweeps.workers import PointQueue

_CONNECT_TIMEOUT_SECONDS = 10


class _JobPlugin(WorkerPlugin):  # type: ignore[misc]
    """The scheduler stores a plugin and sends it once to each worker, including those that join later."""

    def __init__(self, job: Job) -> None:
        self.job = job


def _run_batch(plugin_name: str, points: range) -> Batch:
    job: Job = get_worker().plugins[plugin_name].job
    return job.run_batch(points)


def connect_client(scheduler: Any) -> contextlib.AbstractContextManager[Client]:
    """Return a client context. A client passed as `scheduler` stays open; a new one is closed on exit."""
    if isinstance(scheduler, Client):
        return contextlib.nullcontext(scheduler)
    try:
        return contextlib.closing(Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {scheduler}: {error}.") from None


def run_on_cluster(job: Job, queue: PointQueue, client: Client) -> Generator[Batch]:
    # The name includes the sweep's key, so that a resumed sweep replaces the plugin of a killed client.
    plugin_name, futures = f"hwnoise-sweep-{job.key}", as_completed(loop=client.loop)
    try:
        client.register_plugin(_JobPlugin(job), name=plugin_name)
        if not client.nthreads():
            logging.getLogger("hwnoise").info("The cluster has no workers yet; waiting for one.")
        while queue.pending_count or not futures.is_empty():
            max_future_count = 2 * max(1, sum(client.nthreads().values()))
            while queue.pending_count and futures.count() < max_future_count:
                key = f"hwnoise-{uuid.uuid4().hex}"
                futures.add(client.submit(_run_batch, plugin_name, queue.take_points(), key=key))
            for future in futures.next_batch():
                yield queue.adjust_batch_size(future.result())
    except KilledWorker as error:
        raise HwnoiseError("The same points killed several Dask workers; give them more memory.") from error
    except ModuleNotFoundError as error:
        raise InputError(f"The Dask scheduler and its workers need hwnoise installed: {error}.") from error
    except CancelledError as error:
        raise HwnoiseError("The Dask scheduler disconnected, or it cancelled the sweep.") from error
    except OSError as error:
        raise HwnoiseError(f"The Dask cluster failed: {' '.join(str(error).split())}") from error
    finally:
        futures.clear()
        if client.status == "running":
            with contextlib.suppress(OSError, ValueError):
                client.unregister_worker_plugin(plugin_name)
