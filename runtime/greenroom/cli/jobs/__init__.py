"""What `greenroom job` and `greenroom jobs` show."""
