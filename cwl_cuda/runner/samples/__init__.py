"""--samples: running one workflow for every sample of a sheet, in one queue.

Before the run, `table` reads the file into rows, `cells` reads each cell by its input's type, and
`sheet` checks it all and gives each sample its inputs. `loading` calls them.

During the run, `cohort` advances each sample's workflow. `results` delivers the outputs of a sample
that has succeeded, and `sample_folder` puts them in place. `run_folder` is `OUTDIR/_run`.
"""
