"""Model validation: rank selection, split-half replication, the bootstrap and diagnostics."""
