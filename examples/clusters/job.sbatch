#!/bin/bash
#SBATCH --job-name=rpcdist-hello
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=00:10:00

# Submit it from this directory: sbatch job.sbatch
#
# `make test-slurm` runs this script under Slurm 22.05, on nodes that are network namespaces of one machine.
#
# Ranks, the job's name and the coordinator's address come from the step. The token is the default one, in the
# home directory that the nodes share; where they share none, set RPCDIST_TOKEN_FILE.

# export RPCDIST_INTERFACE=ib0            # to carry calls and collectives on another network
# export RPCDIST_PORT_RANGE=30000-30100   # if a firewall stands between the nodes

# Leave out --kill-on-bad-exit if the program shrinks its groups and carries on when a worker dies.
srun --kill-on-bad-exit python hello.py
