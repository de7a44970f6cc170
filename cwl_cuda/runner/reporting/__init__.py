"""Telling the user what a run's tasks do, while it runs and at its end.

`reporter` keeps the run's report, with a record from `step_records` for each task. `recorder`
writes the run's record, and `step_logs` keeps the steps' output. `evidence` works out why an
attempt failed, and `failure_logs` keeps that attempt's output. `progress` shows how far the run is,
and `idle` why GPUs are idle.
The formats of the report and the record, and the table and the page, are in `cwl_cuda.report`.
"""
