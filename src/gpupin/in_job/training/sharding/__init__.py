"""`gpupin.shard`, of a loader or of a batch."""
