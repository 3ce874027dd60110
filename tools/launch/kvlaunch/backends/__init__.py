"""One module for each kind of cluster.

Each has `make_fleet(job, site)`, and `HONOURS`, which lists the back-end-specific flags it uses.
"""

from types import ModuleType

from kvlaunch.backends import kubernetes, local, mpi, sge, slurm, ssh, template, yarn

BACK_ENDS: dict[str, ModuleType] = {
    "local": local,
    "ssh": ssh,
    "mpi": mpi,
    "slurm": slurm,
    "sge": sge,
    "kubernetes": kubernetes,
    "yarn": yarn,
    "template": template,
}
