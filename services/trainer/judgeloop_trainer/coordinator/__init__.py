"""The coordinator: asyncio, and no torch. `coordinator.py` names the parts and holds the loop."""
