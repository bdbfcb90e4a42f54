"""One file for each format of the report. A format's `render` takes an `Outcome`."""
