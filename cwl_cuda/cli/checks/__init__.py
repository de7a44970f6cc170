"""The checks of `cwl-cuda doctor`.

Each check yields `Finding`s, which `findings` defines. `host`, `engines`, `slurm` and `image` each
check one area. `dump` writes the raw data for a bug report.
"""
