"""Many engines as one, which never pauses, aborts or dies in a caller's sight."""

from engines.pool.member import EngineInfo
from engines.pool.pool import Pool
from engines.pool.weights import Update, Weights

__all__ = ["EngineInfo", "Pool", "Update", "Weights"]
