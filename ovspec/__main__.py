"""`python -m ovspec`, for when the scripts folder is not on the PATH."""

import runpy

runpy.run_module("ovspec_cli.main", run_name="__main__")
