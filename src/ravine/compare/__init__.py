"""Problems, fair races between optimizers, and the report."""
