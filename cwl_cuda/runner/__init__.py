"""The only code that imports cwltool."""
