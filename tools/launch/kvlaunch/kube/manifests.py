"""A job as Kubernetes objects: an indexed Job for each role, a Service and a Secret."""

import base64
import os

from kvlaunch.forwarded import forwarded_variables
from kvlaunch.job import RANK_VARIABLES, TENSORBOARD_PORT, Job, Resources, Role, WorkerPolicy
from kvlaunch.kube.kubectl import Object
from kvlaunch.secret import SECRET, SECRET_FILE, read_secret

JOB_LABEL = "app.kubernetes.io/instance"
ROLE_LABEL = "app.kubernetes.io/component"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
CONTAINER = "kvstore"

_SCHEDULER_PORT = 9091
# For a job whose launcher has died. The other objects belong to the workers' Job, and follow it.
_KEEP_FINISHED_SECONDS = 600


def object_name(job: Job, part: str) -> str:
    return f"{job.name}-{part}"


def secret(job: Job) -> Object:
    values = {name: os.fsencode(text) for name, text in job.private_variables.items()}
    values.pop(SECRET_FILE, None)
    values[SECRET] = read_secret(job.private_variables).strip()
    data = {name: base64.b64encode(value).decode() for name, value in values.items()}
    return _object("v1", "Secret", job, "secret") | {"data": data}


def scheduler_service(job: Job) -> Object:
    return _service(job, Role.SCHEDULER.value, _SCHEDULER_PORT)


def role_job(job: Job, role: Role, queue: str | None) -> Object:
    group = job.groups[role]
    variables = forwarded_variables(in_image=True) | {"DMLC_USE_KUBERNETES": "1"}
    variables |= job.variables(role, object_name(job, Role.SCHEDULER.value), _SCHEDULER_PORT)
    environment: list[Object] = [{"name": k, "value": _literal(v)} for k, v in variables.items()]
    if role in RANK_VARIABLES:
        index = {"fieldPath": f"metadata.annotations['{INDEX_ANNOTATION}']"}
        environment.append({"name": RANK_VARIABLES[role], "valueFrom": {"fieldRef": index}})
    container = _container(group.image, group.command, group.resources) | {
        "env": environment,
        "envFrom": [{"secretRef": {"name": object_name(job, "secret")}}],
    }
    manifest = _job(job, role.value, group.size, container)
    manifest["spec"] |= _restarts(job, role)
    if queue:
        manifest["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = queue
    if role is Role.WORKER:
        manifest["spec"]["ttlSecondsAfterFinished"] = _KEEP_FINISHED_SECONDS
    if role is Role.SERVER:
        # A shard's two copies should not share a machine.
        apart = {
            "labelSelector": {"matchLabels": _labels(job, role.value)},
            "topologyKey": "kubernetes.io/hostname",
        }
        preferred = [{"weight": 100, "podAffinityTerm": apart}]
        manifest["spec"]["template"]["spec"]["affinity"] = {
            "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        }
    return manifest


def tensorboard(job: Job, command: list[str]) -> list[Object]:
    container = _container(job.groups[Role.WORKER].image, command, Resources())
    return [_job(job, "tensorboard", 1, container), _service(job, "tensorboard", TENSORBOARD_PORT)]


def _restarts(job: Job, role: Role) -> Object:
    replaced = role is not Role.WORKER or job.recovery.on_worker_death is WorkerPolicy.WAIT
    if not replaced or job.recovery.max_restarts == 0:
        return {"backoffLimitPerIndex": 0}
    # As on one machine, what comes from outside counts against no limit.
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [137]}},
    ]
    return {"backoffLimitPerIndex": job.recovery.max_restarts, "podFailurePolicy": {"rules": rules}}


def _job(job: Job, part: str, size: int, container: Object) -> Object:
    pod = {
        "restartPolicy": "Never",
        # The Service of a job called kvstore would set KVSTORE_* variables.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "containers": [container],
    }
    spec = {
        "completionMode": "Indexed",
        "completions": size,
        "parallelism": size,
        # Never two pods for one rank.
        "podReplacementPolicy": "Failed",
        "template": {"metadata": {"labels": _labels(job, part)}, "spec": pod},
    }
    return _object("batch/v1", "Job", job, part) | {"spec": spec}


def _container(image: str | None, command: list[str], wish: Resources) -> Object:
    limits: Object = {"memory": f"{wish.memory_mib}Mi"} if wish.memory_mib else {}
    limits |= {"nvidia.com/gpu": str(wish.gpus)} if wish.gpus else {}
    # A limit on cores would throttle a node in the middle of a round.
    requests = limits | ({"cpu": str(wish.cores)} if wish.cores else {})
    return {
        "name": CONTAINER,
        "image": image,
        "command": [_literal(word) for word in command],
        "resources": {"requests": requests, "limits": limits},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _service(job: Job, part: str, port: int) -> Object:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(job, part),
        "ports": [{"port": port}],
    }
    return _object("v1", "Service", job, part) | {"spec": spec}


def _object(version: str, kind: str, job: Job, part: str) -> Object:
    metadata = {"name": object_name(job, part), "labels": _labels(job, part)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata}


def _labels(job: Job, part: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "kvlaunch", JOB_LABEL: job.name, ROLE_LABEL: part}


def _literal(text: str) -> str:
    """Kubernetes would expand $(NAME), and halve $$."""
    return text.replace("$", "$$")
