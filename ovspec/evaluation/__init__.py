"""`ovspec eval`: how far a bundle is from its original."""
