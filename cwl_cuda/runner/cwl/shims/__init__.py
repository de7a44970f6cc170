"""Every use of cwltool's private parts. Audit this folder for each of its releases."""
