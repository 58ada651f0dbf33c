"""Each module here is a suite: its `cases(settings)` lists the rows to measure."""
