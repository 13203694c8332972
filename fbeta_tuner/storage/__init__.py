"""The durable state of a run."""
