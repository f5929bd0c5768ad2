"""Draft trees: the drafters that grow them, the budget that cuts them, and their verification."""
