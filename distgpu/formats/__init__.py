"""All that knows a file format: sources of rows, and saved results."""
