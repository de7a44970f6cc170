"""What becomes of a step's result: the cache, and delivery to --outdir.

The cache, from the bottom up:

- `key` turns a job into its key. It is a pure function, and the place to audit.
- `checksums` and `contents` tell what is in a job's files and folders. `notes` remembers such
  facts between runs.
- `manifest` describes one stored result, and checks its files.
- `store` is the layout on disk, with its locks. `upkeep` lists and prunes it.
- `old_entries` finds results of plain cwltool and of earlier releases that can be trusted.
- `cache` is what a run uses. It puts these parts together.

Delivery: `names` gives each output a name of its own, `delivery` puts it there, and `kept` saves
the finished steps of a run that did not reach its end. `objects` walks CWL values for all of them.
"""
