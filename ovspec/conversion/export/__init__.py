"""optimum-intel, as the exporter of every family that ovspec does not build. It needs the `export` extra."""
