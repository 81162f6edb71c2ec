"""Create one avatar for each video in a directory."""

from splatkin.pipeline.batch.manifest import BatchSummary, ManifestEntry
from splatkin.pipeline.batch.runner import create_batch

__all__ = ["BatchSummary", "ManifestEntry", "create_batch"]
