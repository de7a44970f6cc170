"""Telling the user what a run's tasks do, while it runs and at its end.

`reporter` turns each ended task into a record of the run's report. `evidence` works out why an
attempt failed, and `failure_logs` keeps that attempt's output. `progress` shows how far the run is.
The report's format, and its table and page, are in `cwl_cuda.report`.
"""
