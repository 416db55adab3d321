"""An MCP server from the official SDK: `mcp_counter.py` for stdio, or `mcp_counter.py PORT` for HTTP."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from starlette.responses import Response

server = MCPServer("counter", log_level="WARNING")
games = {}


def game(ctx):
    return games.setdefault((ctx.headers or {}).get("mcp-session-id"), {"total": 0})


@server.tool()
def start(Goal: int, ctx: Context, notes: dict | None = None) -> str:
    game(ctx)["goal"] = Goal
    return json.dumps(notes, sort_keys=True)


@server.tool()
def add(n: int, ctx: Context) -> int:
    game(ctx)["total"] += n
    return game(ctx)["total"]


@server.tool()
def say(word: str, ctx: Context) -> str:
    game(ctx)["total"] += sum(map(word.count, "aeiou"))
    return "Go on."


@server.tool()
def grade(ctx: Context) -> dict:
    return {"reward": game(ctx)["total"] / game(ctx)["goal"]}


@server.tool()
def look():
    return ["A screenshot:", Image(data=bytes(2_000_000), format="png")]


@server.tool()
def variables() -> str:
    return json.dumps(dict(os.environ))


@server.tool()
def crash() -> str:
    print("out of cheese", os.environ.get("KEY"), file=sys.stderr, flush=True)
    os._exit(1)


@server.tool()
async def hang(note: str) -> str:
    child = subprocess.Popen(["sleep", "100"])
    Path(note).write_text(f"{os.getpid()} {child.pid}")
    time.sleep(100)


async def behind_a_gateway(scope, receive, send):
    """It wants a token, and answers 502 while the file DOWN exists."""
    if scope["type"] == "http" and (b"authorization", b"Bearer open-sesame") not in scope["headers"]:
        await Response(status_code=401)(scope, receive, send)
    elif scope["type"] == "http" and Path("DOWN").exists():
        await Response(status_code=502)(scope, receive, send)
    else:
        await app(scope, receive, send)


if sys.argv[1:]:
    app = server.streamable_http_app()
    uvicorn.run(behind_a_gateway, port=int(sys.argv[1]), log_level="warning")
else:
    server.run()
