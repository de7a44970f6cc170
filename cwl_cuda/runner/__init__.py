"""Running a workflow.

`executor` puts these parts together. Each imports only the parts below it.

- `reporting` records and shows what happens, and `samples` runs a workflow over a sheet.
- `tasks` takes each step through its states, to a back end and back.
- `results` is the cache, and the delivery of outputs.
- `cwl` is all that touches cwltool.
"""
