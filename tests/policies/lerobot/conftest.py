from tests.policies.lerobot.acting import published, upstream

__all__ = ["published", "upstream"]
