"""Reads the folder of a GraphBolt `OnDiskDataset`, without DGL."""
