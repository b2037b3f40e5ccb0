"""Where keys, leases and the journal are kept: one protocol, and its implementations."""
