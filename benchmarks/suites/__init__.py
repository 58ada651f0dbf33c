"""Each module here is a suite: its `cases(workloads, device)` lists the rows to measure."""
