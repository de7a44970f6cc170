"""Lets the runs on one host share its GPUs, through locked files and without a daemon.

A lease says that a step holds some GPUs. A wait says that a step is waiting for some. Both are
records. The modules, in reading order:

- records: the content of a record, and its file format.
- folder: the shared folder that holds the files, and its lock.
- handle: a record that this process owns.
- store: creates records, and reads those of other runs.
- outsiders: detects lost GPUs, and processes that use a GPU without a lease.
"""
