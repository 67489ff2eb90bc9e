"""Downloads of the datasets and of the official checkpoint."""
