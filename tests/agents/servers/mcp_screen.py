"""An MCP server whose tools answer with screenshots, as hud's do. It pays for typed vowels."""

import io

import PIL.Image
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("screen", log_level="WARNING")
typed = []


def screenshot():
    file = io.BytesIO()
    PIL.Image.new("RGB", (56, 56), ["red", "green", "blue"][len(typed) % 3]).save(file, "PNG")
    return Image(data=file.getvalue(), format="png")


@server.tool()
def setup():
    return screenshot()


@server.tool()
def write(text: str):
    typed.append(text)
    return ["Typed.", screenshot()]


@server.tool()
def evaluate() -> dict:
    return {"reward": sum(map("".join(typed).count, "aeiouw")) / 10}


server.run()
