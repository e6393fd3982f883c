"""All that knows a device: one protocol of block operations, for the CPU and for GPUs."""
