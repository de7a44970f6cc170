"""Taking each of a workflow's steps from "ready" to "ended".

A *task* is one step of the run: a tool with its inputs. It has one or more *attempts*. Read the
modules in this order:

- `states` lists the states of a task, and the moves between them.
- `task` holds the data of a task and of an attempt, and `run` what all tasks share.
- `lifecycle` makes every move, each in answer to one event. It runs in the main thread.
  `attempt_maker` works out what each attempt asks for, and `endings` logs and keeps the results.
- `loop` is the main thread. It waits for events, and passes them to the lifecycle.
  It gets new tasks from a `driver`.
- `preparation` stages the next step for each GPU while the GPU is still busy.
- `earlier_jobs` decides when a killed run's cluster jobs are known not to be needed.
- `duplicates` lets identical tasks wait for one result.
- `workers` runs slow work in other threads: cache searches, image pulls and attempts.
- `execution` is one attempt, in its own thread. `verdicts` finds failures behind an exit code 0,
  `output_tail` keeps the end of a step's output, and `link_mounts` makes links work in containers.
- `retries` decides what follows a failed attempt, and `suspicions` holds GPUs back.
- `images` fetches each image once, and `throttle` limits how many of some steps run at once.
"""
