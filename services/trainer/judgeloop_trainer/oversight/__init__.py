"""Watches for a reward that is being gamed: a second judge, and alarms."""
