"""`report.html`: one page a run, with no script and nothing to fetch."""
