"""Tells the processes of a job apart, in messages and in the names of their files."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# Set by torchrun and its kin, Open MPI, MPICH and srun.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


@dataclass(frozen=True)
class Identity:
    """``worker`` is a multiprocessing child's name. ``is_run`` marks ``run``'s own process."""

    pid: int
    rank: int | None
    program: str
    worker: str
    is_run: bool

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"rank {self.rank}, "
        return f"{rank}process {self.pid} ({self.worker or self.program})"

    @property
    def obvious(self) -> bool:
        """Whether a reader would assume this process when none is named."""
        return self.is_run and self.rank is None


def identify(environ: Mapping[str, str], *, is_run: bool) -> Identity:
    """Describe this process as it is now. A worker learns its name and rank after it starts."""
    program = printable(os.path.basename(sys.argv[0]) if sys.argv else "")
    program = "python" if program.startswith("-") else program
    return Identity(os.getpid(), rank_in(environ), program, _worker_name(), is_run)


def printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:60] or "python"


def _worker_name() -> str:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info and (worker := get_worker_info()):
        return f"DataLoader worker {worker.id}"
    process = sys.modules.get("multiprocessing.process")
    return printable(process.current_process().name) if process and process.parent_process() else ""


def rank_in(environ: Mapping[str, str]) -> int | None:
    values = (environ.get(name, "").strip() for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def beside(path: Path, label: str) -> Path:
    """Return ``job-LABEL.csv.gz`` for ``job.csv.gz``."""
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}-{label.replace(':', '')}{dot}{suffixes}")


def is_stream(path: Path) -> bool:
    """Whether this is a pipe or a device, which can be neither replaced nor renamed."""
    return path.exists() and not path.is_file()


def path_for_rank(path: Path, rank: int | None) -> Path:
    """Give separate runs that were all told one name a file each.

    Exactly one rank keeps the name. It is the rank that the name spells, as in ``found3.json`` or
    ``rank3/found.json``, or else rank 0.
    """
    spelled = re.findall(r"\d+", path.stem) or re.findall(r"^(?:rank\D?)?(\d+)$", path.parent.name)
    if rank in (None, int(spelled[-1]) if spelled else 0) or is_stream(path):
        return path
    return beside(path, f"rank{rank}")
