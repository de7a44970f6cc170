"""Loading CWL documents through cwltool.

`loading` is the entry point. It registers our `schemas`, applies `fixups` to the text of each file,
and checks the GPU `declarations` and Arvados' `memory_retry` hint. The result is a process made of
the classes in `tool` and `workflow`. `outputs` works out which files a failed step would have
delivered.
"""
