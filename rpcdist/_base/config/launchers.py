"""The rank, world size and job id that launchers leave in the environment."""

from dataclasses import dataclass

from rpcdist._base.config.environment import Environment, Setting

# Rank, size, and the parts of the job id. The innermost launcher comes first: mpirun may run in a SLURM step.
_LAUNCHERS: tuple[tuple[str, str | None, tuple[str, ...]], ...] = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("PMI_RANK", "PMI_SIZE", ()),
    # Only a step has a step size. A plain batch script would otherwise look like rank 0 of many.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("JOB_COMPLETION_INDEX", None, ()),
)


@dataclass(frozen=True, slots=True)
class Launch:
    rank: Setting | None = None
    world_size: Setting | None = None
    job: str | None = None


def detect_launch(environment: Environment) -> Launch:
    """What the launcher says. The variables of two launchers are never mixed."""
    for rank_variable, size_variable, job_variables in _LAUNCHERS:
        rank = environment.get(rank_variable)
        size = environment.get(size_variable) if size_variable else None
        if rank and (size or not size_variable):
            job = ".".join(part.text for part in map(environment.get, job_variables) if part)
            return Launch(rank, size, job or None)
    return Launch()
