"""Every public call, through each interface and on inputs that nothing was tuned to."""
