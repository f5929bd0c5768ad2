"""From a picture to the rows that a decoder reads: decoding it, and each family's processor and tower."""
