"""What becomes of a step's result: the cache, and delivery to --outdir.

The cache, from the bottom up:

- `key` turns a job into its key. It is a pure function, and the place to audit.
- `checksums` and `contents` tell what is in a job's files and folders. `notes` remembers such
  facts between runs, and `turns` decides whose large inputs are read first.
- `manifest` describes one stored result, and checks its files.
- `store` is the layout on disk, with its locks. `upkeep` lists and prunes it.
- `keying` gathers a step's job and contents for its key, and `image_ids` identifies its image.
- `handles` records each cluster job, so that `adoption` can take it over after a kill.
- `cache` holds what a run's steps share of all this.
- `reuse` checks a stored result and collects its outputs, with `links` and `handouts`.
- `lookup` is one step's use of the cache, from the search to the saved result.

Delivery: `outputs` is in charge. `names` gives each output a name of its own, `delivery` puts it
there, and `kept` saves the finished steps of a run that did not reach its end.
"""
