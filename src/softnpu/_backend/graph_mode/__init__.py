"""Upstream's backends for torch.compile, which run a traced graph, and capture and replay it."""
