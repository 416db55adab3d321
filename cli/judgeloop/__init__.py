"""The `judgeloop` command. Programs use `judgeloop_client`."""
