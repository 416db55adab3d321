"""A number that can be doubled or raised by one, as an MCP server on standard input and output."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("reach")
game = {"number": 0}


@server.tool()
def setup(start: int) -> None:
    game["number"] = start


@server.tool()
def double() -> int:
    """Double the number."""
    game["number"] *= 2
    return game["number"]


@server.tool()
def add_one() -> int:
    """Add one to the number."""
    game["number"] += 1
    return game["number"]


@server.tool()
def evaluate(goal: int) -> dict[str, float]:
    return {"reward": float(game["number"] == goal)}


server.run()
