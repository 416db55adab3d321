"""A run on Kubernetes. The trainer's Job owns everything but the storage, so nothing outlasts the run.

launcher    the order of it all
workloads   which pods a recipe needs, with their images and GPUs
project     the recipe and files that the pods read
objects     deploy/kubernetes, filled with those
kubectl     the calls to the cluster
"""
