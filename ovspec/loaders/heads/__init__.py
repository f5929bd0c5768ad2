"""Eagle3 heads and DFlash drafts, in every trainer's layout. None of their own code is run."""
