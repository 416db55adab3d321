"""A recipe as Slurm jobs.

jobs          which jobs there are, and their resources
scripts       their text
snapshot      the folder that they run from
rehearsal     `check` and the downloads, in their environment
controller    sbatch and squeue
supervise.sh  signals, restarts and release, inside each job
"""
