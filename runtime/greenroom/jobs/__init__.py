"""What jobs are made of: rows in, records out, scores and reports. Python and the command line share it."""
