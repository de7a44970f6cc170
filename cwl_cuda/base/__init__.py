"""What every layer uses: errors, settings, file reading and small value types."""
