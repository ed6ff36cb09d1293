"""Tables and reports in each file format."""
