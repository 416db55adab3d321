import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys
from judgeloop_client import replicas
from judgeloop_common.logs import configure_logs
from judgeloop_judge.backends import api

configure_logs(*sys.argv[1:])
for module in (replicas, api):
    module.log.info("connected")
    module.log.warning("lost")
"""


@pytest.mark.parametrize(("service", "level", "shown"), [([], "", 0), ([], "debug", 2), (["trainer"], "", 2)])
def test_a_command_notes_connections_only_when_debugging(monkeypatch, service, level, shown):
    monkeypatch.setenv("JUDGELOOP_LOG_LEVEL", level)
    output = subprocess.run([sys.executable, "-c", SCRIPT, *service], capture_output=True, text=True).stderr
    assert (output.count("connected"), output.count("lost")) == (shown, 2)
