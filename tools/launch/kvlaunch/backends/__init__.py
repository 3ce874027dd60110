"""One module for each kind of cluster, with a Fleet, or with a Manager for an AgentFleet.

Each of these classes has `honours`, which lists the back-end-specific flags that it uses.
"""

from kvlaunch.agents.manager import Manager
from kvlaunch.backends import kubernetes, local, mpi, sge, slurm, ssh, template, yarn

BACK_ENDS: dict[str, type[local.Local | kubernetes.Kubernetes | Manager]] = {
    "local": local.Local,
    "ssh": ssh.Ssh,
    "mpi": mpi.Mpi,
    "slurm": slurm.Slurm,
    "sge": sge.GridEngine,
    "kubernetes": kubernetes.Kubernetes,
    "yarn": yarn.Yarn,
    "template": template.Template,
}
