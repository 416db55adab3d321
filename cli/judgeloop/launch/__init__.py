"""`judgeloop launch` submits a recipe to Slurm, Kubernetes or Hugging Face Jobs, each from its own folder.

They share these modules:

bundle     The recipe and the local files that go along.
own_build  The running judgeloop, as a wheel.
variables  The environment variables that go along.
logins     The logins that a job would lack.
memory     The main memory to ask for.
remote     The run's name, and what changes in a recipe that runs on another machine.
"""
