"""Which format each matrix gets, and how floats are brought onto a grid."""
