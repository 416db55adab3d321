"""What `judgeloop launch` submits to each kind of cluster."""
