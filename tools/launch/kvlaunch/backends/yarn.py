"""Starts the nodes as the components of a YARN service."""

import json
import shlex
import urllib.parse
from pathlib import Path

from kvlaunch import tool
from kvlaunch.agents.manager import Launch, Manager
from kvlaunch.capacity import check_fit
from kvlaunch.errors import UNAVAILABLE, LaunchError
from kvlaunch.job import PLACED_ROLES, TENSORBOARD_PORT, Node, Resources, Role
from kvlaunch.yarn_api import GPU, SERVICES, ResourceManager

_UPLOAD_SECONDS = 3600
_TENSORBOARD = Resources(1, 4096)


class Yarn(Manager):
    """Anyone can read a service's spec, so commands and variables go in private files of HDFS."""

    honours = (
        *Manager.honours,
        "archives",
        "files",
        "hdfs_tempdir",
        "image",
        "queue",
        "resources",
        "yarn_url",
    )
    runs_tensorboard = True
    moves_agents = False

    def __post_init__(self) -> None:
        if not self.site.yarn_url:
            raise LaunchError(
                "--launcher yarn needs the ResourceManager. Pass --yarn-url http://HOST:8088."
            )
        self._yarn = ResourceManager(self.site.yarn_url)
        self._service = f"{SERVICES}/{self.job.name}"
        self._folder = f"{(self.site.hdfs_tempdir or '/tmp').rstrip('/')}/{self.job.name}"
        self._uploaded = self._submitted = False

    def peers(self) -> list[str]:
        return [urllib.parse.urlsplit(self.site.yarn_url or "").hostname or ""]

    def describe(self) -> str:
        request = f"# POST {self._yarn.address(SERVICES)}\n{json.dumps(self._spec(), indent=2)}"
        return "\n".join([*map(str, self._uploads()), request])

    def prepare(self) -> None:
        tool.require("hdfs", "Launch from a machine with Hadoop's client.")
        check_fit(self.job, self._yarn.machines(), "YARN's nodes")
        self._uploaded = True
        for upload in self._uploads():
            tool.run(upload.command, upload.input_text, _UPLOAD_SECONDS)
        self._submitted = True
        self._yarn.call("POST", SERVICES, self._spec())
        tool.notify(f"submitted the service {self.job.name}.")

    def launches(self, nodes: list[Node]) -> list[Launch]:
        """YARN starts the containers, and replaces those that fail."""
        return []

    def explain_wait(self) -> str:
        try:
            service = self._yarn.call("GET", self._service)
            path = f"/ws/v1/cluster/apps/{service.get('id')}"
            reason = self._yarn.call("GET", path)["app"].get("diagnostics") or ""
        except LaunchError as error:
            return str(error)
        state = f"the service {self.job.name} is {service.get('state')}. {reason}".strip()
        if service.get("state") in ("FAILED", "STOPPED", "SUCCEEDED"):
            remedy = f"See `yarn logs -applicationId {service.get('id')}`."
            raise LaunchError(f"{state} {remedy}", UNAVAILABLE)
        return state

    def clean_up(self) -> None:
        if self._submitted:
            try:
                self._yarn.call("DELETE", self._service)
            except LaunchError as error:
                tool.notify(f"if it exists, run `yarn app -destroy {self.job.name}`: {error}")
        if self._uploaded:
            tool.ask(["hdfs", "dfs", "-rm", "-r", "-skipTrash", self._folder])

    def _scripts(self) -> dict[str, str]:
        scripts = {
            role.value: self.scripts.private() + self.scripts.agent(role, '"$1"', ".")
            for role in PLACED_ROLES
        }
        if self.job.tensorboard:
            scripts["tensorboard"] = f"exec {shlex.join(self.job.tensorboard)}\n"
        return scripts

    def _uploads(self) -> list[Launch]:
        # The client takes a local path for a URI.
        shipped = [path.absolute().as_uri() for path in [*self.site.files, *self.site.archives]]
        steps = [(["-mkdir", "-p", self._folder], ""), (["-chmod", "700", self._folder], "")]
        steps += [(["-put", "-", f"{self._folder}/{n}.sh"], s) for n, s in self._scripts().items()]
        steps += [(["-put", *shipped, self._folder], "")] if shipped else []
        return [Launch("hdfs", [], ["hdfs", "dfs", *words], text) for words, text in steps]

    def _spec(self) -> dict[str, object]:
        groups = self.job.groups
        components = [
            self._component(r.value, groups[r].size, groups[r].resources, groups[r].image)
            for r in PLACED_ROLES
        ]
        if self.job.tensorboard:
            image = groups[Role.WORKER].image
            components.append(self._component("tensorboard", 1, _TENSORBOARD, image))
        return {
            "name": self.job.name,
            "version": "1",
            **({"queue": self.site.queue} if self.site.queue else {}),
            "components": components,
            "quicklinks": self._tensorboard_link() | self.job.quicklinks,
        }

    def _tensorboard_link(self) -> dict[str, str]:
        host = "tensorboard-0.${SERVICE_NAME}.${USER}.${DOMAIN}"
        return {"TensorBoard": f"http://{host}:{TENSORBOARD_PORT}"} if self.job.tensorboard else {}

    def _component(
        self, name: str, size: int, wish: Resources, image: str | None
    ) -> dict[str, object]:
        files = [self._file("STATIC", path) for path in [Path(f"{name}.sh"), *self.site.files]]
        files += [self._file("ARCHIVE", path) for path in self.site.archives]
        resource: dict[str, object] = {
            "cpus": wish.cores or 1,
            "memory": str(wish.memory_mib or 1024),
        }
        if wish.gpus:
            resource["additional"] = {GPU: {"value": wish.gpus, "unit": ""}}
        return {
            "name": name,
            "number_of_containers": size,
            **({"artifact": {"id": image, "type": "DOCKER"}} if image else {}),
            # Where the files are put differs between releases.
            "launch_command": f"[ -d resources ] && cd resources; sh {name}.sh ${{COMPONENT_ID}}",
            "resource": resource,
            "restart_policy": "ON_FAILURE",
            "configuration": {
                # A failed container is then replaced, perhaps elsewhere, and not retried in place.
                "properties": {"yarn.service.container-failure.retry.max": "0"},
                "files": files,
            },
        }

    def _file(self, kind: str, path: Path) -> dict[str, str]:
        return {"type": kind, "src_file": f"{self._folder}/{path.name}", "dest_file": path.name}
