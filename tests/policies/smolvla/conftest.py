from tests.policies.lerobot.acting import published, stock

__all__ = ["published", "stock"]
