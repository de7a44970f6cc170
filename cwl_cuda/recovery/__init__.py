"""Finds out why an attempt failed, and what the next attempt should ask for. It does no I/O.

- messages: the errors that programs print when a GPU is full or faulty.
- diagnosis: finds the cause from the exit code, the output and the back end's report.
- policy: decides from the cause whether to retry, and with which resources.
- blame: decides whether a GPU is at fault for the steps that fail on it.
"""
