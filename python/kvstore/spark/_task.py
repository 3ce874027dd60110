"""One barrier task, on an executor: a worker, and its share of the scheduler and servers.

The task restarts those itself, since Spark would restart the whole stage.
"""

import base64
import contextlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pyspark import BarrierTaskContext
from pyspark.sql import Row

from kvstore import KVStore
from kvstore._plan import ROOT_CAUSE_SECONDS, Failure, NodeId, Plan, Rendezvous, reserve
from kvstore._services import Services

T = TypeVar("T")
Training = Callable[[KVStore, Iterator[Row]], T]


def run_task(plan: Plan, function: Training[T], rows: Iterable[Row]) -> list[T]:
    context = BarrierTaskContext.get()
    try:
        return [_work(context, plan, function, rows)]
    except (Exception, SystemExit) as error:
        failure = Failure.of(f"worker {context.partitionId()}", error)
    if failure.is_secondary:
        # Spark reports the first task to fail, which should be the one that knows why.
        time.sleep(ROOT_CAUSE_SECONDS)
    # Only text reaches the driver, and it comes inside a long Java stack trace.
    packed = base64.b64encode(json.dumps(failure).encode()).decode()
    raise RuntimeError(f"{failure.text}\n<kvstore {packed}>")


def find_failure(report: str) -> Failure | None:
    match = re.search(r"<kvstore ([A-Za-z0-9+/=]+)>", report)
    return Failure(*json.loads(base64.b64decode(match[1]))) if match else None


def _work(context: BarrierTaskContext, plan: Plan, function: Training[T], rows: Iterable[Row]) -> T:
    rank = context.partitionId()
    hosts = [task.address.split(":")[0] for task in context.getTaskInfos()]
    with contextlib.ExitStack() as resources:
        offer = None
        if rank == 0:
            reservation, offer = reserve(hosts[0])
            resources.enter_context(reservation)
        rendezvous = Rendezvous(*json.loads(context.allGather(json.dumps(offer))[0]))
        ids = [NodeId("scheduler")] if rank == 0 else []
        ids += [NodeId("server", server) for server in servers_of(rank, hosts, plan.num_servers)]
        services = Services(plan, rendezvous, ids)
        resources.callback(services.stop)
        with services.open_store(rank) as store:
            result = function(store, iter(rows))
        # The other workers still need this task's servers.
        context.barrier()
        services.stop(job_is_done=True)
        return result


def servers_of(rank: int, hosts: list[str], num_servers: int) -> range:
    """A task's servers. Each host gets one before any gets two, to keep a shard's copies apart."""
    order = sorted(range(len(hosts)), key=lambda task: hosts[:task].count(hosts[task]))
    return range(order.index(rank), num_servers, len(hosts))
